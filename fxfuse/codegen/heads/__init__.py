"""The heads kernel, for a formula over each attention head such as a rotary embedding."""

from fxfuse.codegen.heads import kernel as kernel  # importing it registers the kernel for its spec
