"""The kernel of a short depthwise convolution along the tokens."""

from fxfuse.codegen.convolution import kernel as kernel  # importing it registers the kernel for its spec
