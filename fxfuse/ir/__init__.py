"""What a kernel computes: expressions, kernel specs, and a torch reference for each spec."""
