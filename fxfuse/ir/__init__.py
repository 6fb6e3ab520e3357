"""Elementwise expressions and their gradients, the limits of the kernels, and the FP8 recipe."""
