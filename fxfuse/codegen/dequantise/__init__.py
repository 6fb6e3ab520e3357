"""Quantised weights: the code that reads a tile of one, and the kernel that writes a whole one out."""

from fxfuse.codegen.dequantise import kernel as kernel  # importing it registers the kernel for its spec
