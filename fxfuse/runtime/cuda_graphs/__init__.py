"""CUDA graphs: a compiled graph is captured once, and then replayed with one launch."""
