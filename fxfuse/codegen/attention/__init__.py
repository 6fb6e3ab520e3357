"""Flash attention, with its mask, its rotary embedding and its KV cache write."""

from fxfuse.codegen.attention import kernel as kernel  # importing it registers the kernel for its spec
