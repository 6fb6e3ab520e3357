"""A launch of the model's own `@triton.jit` kernel, which Dynamo puts in the graph as a higher-order op."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch.fx import Node

from fxfuse.private import subclasses, untraced
from fxfuse.private.names import find

LAUNCH = find("torch._higher_order_ops.triton_kernel_wrap.triton_kernel_wrapper_mutation")
_kernels = find("torch._higher_order_ops.triton_kernel_wrap.kernel_side_table")
_find_writes = find("torch._higher_order_ops.triton_kernel_wrap.get_mutated_tensors")
_WRITES = "written_arguments"


def is_launch(node: Node) -> bool:
    return node.target is LAUNCH


def note_writes(node: Node, given: Mapping[str, Any]) -> None:
    """torch reads the writes from the kernel's IR. If it cannot, it names every tensor."""
    with subclasses.no_function_modes(), untraced():
        parts = ("kernel_idx", "constant_args_idx", "kwargs", "tma_descriptor_metadata")
        node.meta[_WRITES] = tuple(_find_writes(*map(given.get, parts)))


def written_by(node: Node) -> list[Node]:
    named: Any = node.kwargs["kwargs"]
    return [each for name in node.meta[_WRITES] if isinstance(each := named.get(name), Node)]


def name_of(node: Node) -> str:
    kernel = _kernels.get_kernel(node.kwargs["kernel_idx"])
    while hasattr(kernel, "fn"):  # an autotuner holds the kernel, and that its function
        kernel = kernel.fn
    return f"the Triton kernel {kernel.__name__}"
