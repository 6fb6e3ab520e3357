"""Generates Triton kernels, with one folder per kind behind the protocol of `kernel.py`. Nothing here uses FX."""
