"""The row kernel, for formulas along the last axis such as a norm."""

from fxfuse.codegen.row import kernel as kernel  # importing it registers the kernel for its spec
