"""The benchmarks' calls into torch's internals: Dynamo's counters, and Inductor's code for an absent H100."""

from __future__ import annotations

import contextlib
import copy
import math
import types
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch._dynamo.utils import counters
from torch._subclasses.fake_tensor import unset_fake_temporarily

from fxfuse.torch_private import new_fake_mode

_H100 = types.SimpleNamespace(
    name="NVIDIA H100",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=65_536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    total_memory=80 << 30,
    shared_memory_per_block=49_152,
    shared_memory_per_block_optin=232_448,
    L2_cache_size=50 << 20,
)
# The first two would run on the device.
_SETTINGS = {
    "joint_graph_constant_folding": False,
    "shape_padding": False,
    "fx_graph_cache": False,
    "compile_threads": 1,
}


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


class _Generated(BaseException):
    """Leaves the compiler with the code. Not an `Exception`, so that no handler on the way takes it."""


@contextlib.contextmanager
def on_fake_h100(model: nn.Module) -> Iterator[Any]:
    """A copy of a model from the meta device, on fake CUDA tensors. Tensors that are made inside are fake too."""
    from torch._dynamo.device_interface import CudaInterface

    mode, memo = new_fake_mode(), {}
    with mode:
        for tensor in (*model.parameters(), *model.buffers()):
            fake = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cuda:0")
            memo[id(tensor)] = nn.Parameter(fake, requires_grad=False) if isinstance(tensor, nn.Parameter) else fake
    model = copy.deepcopy(model, memo)
    answers = {
        "torch.cuda.get_device_properties": _H100,
        "torch.cuda.get_device_capability": (_H100.major, _H100.minor),
        "torch.cuda.current_device": 0,
        "torch._inductor.scheduler.has_triton": True,
        "torch._inductor.compile_fx._check_triton_bf16_support": None,
        "torch.utils._triton.triton_hash_with_backend": "no driver",
    }
    with contextlib.ExitStack() as stack:
        for name, answer in answers.items():
            stack.enter_context(mock.patch(name, lambda *_, answer=answer: answer))
        stack.enter_context(mock.patch.object(CudaInterface, "get_device_properties", staticmethod(lambda *_: _H100)))
        # The tracer would really make a scalar constant on the device.
        stack.enter_context(mock.patch("torch.fx.experimental.proxy_tensor.CONSTANT_NUMEL_LIMIT", 0))
        stack.enter_context(torch._inductor.config.patch(_SETTINGS))
        stack.enter_context(torch.no_grad())
        stack.enter_context(mode)
        yield model


def with_cudnn_attention(gm: torch.fx.GraphModule, example_inputs: Any) -> Any:
    """Stock Inductor as a backend. SDPA asks the driver which kernel to use, so here that choice is made for it."""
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

    try:
        # Under a dispatch mode, fxfuse would not compile.
        with mock.patch.object(GraphLowering, "compile_to_module", generate), unset_fake_temporarily():
            compiled_call()
    except _Generated as generated:
        return str(generated)
    finally:
        torch.compiler.reset()
    raise RuntimeError("the call did not reach Inductor")
