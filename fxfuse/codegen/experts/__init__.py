"""The experts' kernel: products in which each row selects its weight from a stack, and their gradients."""

# Importing these registers each kernel for its spec.
from fxfuse.codegen.experts import gradient as gradient
from fxfuse.codegen.experts import kernel as kernel
