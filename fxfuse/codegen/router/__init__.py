"""The router's kernel: from each token's scores to its experts and their weights."""

from fxfuse.codegen.router import kernel as kernel  # importing it registers the kernel for its spec
