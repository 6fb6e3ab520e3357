"""Runs every architecture of the installed transformers, tiny, on the generated kernels."""
