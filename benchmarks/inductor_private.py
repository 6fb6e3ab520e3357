"""The benchmarks' calls into torch's internals: Dynamo's counters, the int4 kernel and Inductor's code."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._dynamo.utils import counters


def graphs_compiled() -> int:
    return counters["stats"]["unique_graphs"]


def cuda_graph_skips() -> int:
    """How often Inductor was asked for a CUDA graph and found that it could not make one."""
    return counters["inductor"]["cudagraph_skips"]


@contextlib.contextmanager
def generated_code() -> Iterator[list[str]]:
    """Collects the modules that Inductor writes or finds in its cache."""
    from torch._inductor.graph import GraphLowering

    modules: list[str] = []
    with mock.patch.object(GraphLowering, "save_output_code", modules.append):
        yield modules


def timer_wrapped(wrap: Callable[[Any], Any]) -> contextlib.AbstractContextManager[Any]:
    """Inside, Inductor times its candidates through `wrap(timer)`."""
    from torch._inductor.runtime.benchmarking import benchmarker

    return mock.patch.object(benchmarker, "benchmark_gpu", wrap(benchmarker.benchmark_gpu))


def pack_int4(codes: Tensor) -> Tensor:
    """Lays out [out, in] codes from 0 to 15 for `int4_matmul`, with the most inner tiles, as torchao does."""
    if codes.is_cuda:
        return torch._convert_weight_to_int4pack(codes[:, 0::2] << 4 | codes[:, 1::2], 8)
    return torch._convert_weight_to_int4pack_for_cpu(codes.int(), 8)


def int4_matmul(x: Tensor, packed: Tensor, group: int, scales: Tensor) -> Tensor:
    multiply = torch.ops.aten._weight_int4pack_mm if x.is_cuda else torch.ops.aten._weight_int4pack_mm_for_cpu
    return multiply(x.contiguous(), packed, group, scales)


class _Generated(BaseException):
    """Leaves the compiler with the code. Not an `Exception`, so that no handler on the way takes it."""


def with_cudnn_attention(gm: torch.fx.GraphModule, example_inputs: Any) -> Any:
    """Stock Inductor as a backend. SDPA would not choose cuDNN on the simulator, so that choice is made for it."""
    for node in gm.graph.nodes:
        if node.target is torch.nn.functional.scaled_dot_product_attention:
            node.target = _cudnn_attention
    gm.recompile()
    return torch._inductor.compile(gm, example_inputs)


def _cudnn_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if attn_mask is not None and attn_mask.dtype == torch.bool:  # as SDPA does for every kernel that takes a mask
        attn_mask = torch.where(attn_mask, 0.0, -math.inf).to(query.dtype)
    attend = torch.ops.aten._scaled_dot_product_cudnn_attention
    return attend(query, key, value, attn_mask, False, dropout_p, is_causal, False, scale=scale)[0]


def wrapper_code(compiled_call: Callable[[], object]) -> str:
    """The Python module that Inductor writes for the first graph of the call. Nothing is built or run."""
    from torch._inductor.graph import GraphLowering

    def generate(graph: Any) -> None:
        raise _Generated(graph.codegen()[0].value)

    # A cache would skip the code's generation, and padding would be decided by timing.
    settings = {"fx_graph_cache": False, "shape_padding": False, "compile_threads": 1}
    try:
        with mock.patch.object(GraphLowering, "compile_to_module", generate), torch._inductor.config.patch(settings):
            compiled_call()
    except _Generated as generated:
        return str(generated)
    finally:
        torch.compiler.reset()
    raise RuntimeError("the call did not reach Inductor")
