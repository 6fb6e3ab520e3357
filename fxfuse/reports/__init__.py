"""What fxfuse did and did not fuse, as data and as text."""
