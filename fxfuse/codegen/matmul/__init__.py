"""The matmul kernel: linears that share a launch, with an optional norm before them and an epilogue each."""

from fxfuse.codegen.matmul import kernel as kernel  # importing it registers the kernel for its spec
from fxfuse.codegen.matmul import low_rank as low_rank
