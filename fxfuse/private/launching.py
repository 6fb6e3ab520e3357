"""Fast queries of torch's state for a launch. The public calls take microseconds each, as long as the launch itself."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from fxfuse.private.names import find

_C: Any = torch._C

# A build without CUDA lacks the first two, and never calls them.
current_device: Callable[[], int] = getattr(_C, "_cuda_getDevice", torch.cuda.current_device)
current_stream: Any = getattr(_C, "_cuda_getCurrentRawStream", None)  # from a device index to a stream handle
fp32_precision: Callable[[], str] = functools.partial(find("torch._C._get_fp32_precision_getter"), "cuda", "matmul")
empty_strided: Callable[..., torch.Tensor] = find(
    "torch._C._dynamo.guards._empty_strided_cuda"
)  # on the current device


def attention_settings() -> tuple[bool, bool, bool]:
    cuda = torch.backends.cuda
    return cuda.cudnn_sdp_enabled(), cuda.flash_sdp_enabled(), torch.are_deterministic_algorithms_enabled()
