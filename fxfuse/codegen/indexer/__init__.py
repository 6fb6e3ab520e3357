"""The kernel of a sparse attention's indexer, which gives each key one score for each query."""

from fxfuse.codegen.indexer import kernel as kernel  # importing it registers the kernel for its spec
