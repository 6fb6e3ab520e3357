"""The vendor's kernels for what PyTorch's own ops in the references do not reach: training's attention, and FP8."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fxfuse.codegen.launch import Call
from fxfuse.ir.reference import as_sdpa
from fxfuse.ir.specs import AttentionGradSpec, AttentionSpec, MatmulSpec
from fxfuse.torch_private import kernels


def attention_kernels(call: Call) -> Sequence[str]:
    """The names of those that may take the call. They know no mask but a causal one."""
    spec, q = call.spec, call.tensors[0]
    if isinstance(spec, AttentionGradSpec) and spec.plain_delta:
        spec = spec.forward
    if not isinstance(spec, AttentionSpec) or spec.statistics == "peak":
        return ()
    if spec.operands or spec.solid_score or not as_sdpa(spec):
        return ()
    if q.is_cuda:
        return () if spec.dtype == torch.float32 else allowed_attention()
    return ("cpu",) * q.is_cpu


def allowed_attention() -> tuple[str, ...]:
    """The CUDA kernels that torch's settings allow. As in SDPA, deterministic mode rules out cuDNN's."""
    cudnn = torch.backends.cuda.cudnn_sdp_enabled() and not torch.are_deterministic_algorithms_enabled()
    return ("cudnn",) * cudnn + ("flash",) * torch.backends.cuda.flash_sdp_enabled()


def attention(name: str, call: Call) -> list[Tensor]:
    spec = call.spec.forward if isinstance(call.spec, AttentionGradSpec) else call.spec
    assert isinstance(spec, AttentionSpec)
    form = as_sdpa(spec)
    assert form is not None
    q, k, v = (_unit_stride(tensor.to(spec.dtype)) for tensor in call.tensors[:3])
    if not len(q) == len(k) == len(v) or (spec.causal and q.shape[-2] != k.shape[-2]):
        raise ValueError("it takes no keys that are shared by the batch, and no causal mask that is not square")
    if spec is call.spec:
        out, log_total = kernels.forward(name, q, k, v, spec.causal, form[0])
        results: Sequence[Tensor] = out, F.pad(log_total, (0, 1), value=1.0)
    else:
        out, statistics, d_out, _ = call.tensors[3:]
        log_total, d_out = statistics[..., :1].contiguous(), _laid_like(d_out, torch.empty_like(out))
        results = kernels.backward(name, d_out, (q, k, v), out, log_total, spec.causal, form[0])
    return [_laid_like(result, empty) for result, empty in zip(results, call.outputs, strict=True)]


def fp8_products(spec: MatmulSpec, tensors: Sequence[Tensor]) -> list[list[Tensor]]:
    return [list(map(_fp8_product, part.inputs, part.weights)) for part in spec.split(tensors)]


def _fp8_product(x: Tensor, weight: Tensor) -> Tensor:
    return kernels.scaled_mm(x.reshape(-1, x.shape[-1]), weight).view(*x.shape[:-1], len(weight))


def _unit_stride(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _laid_like(tensor: Tensor, empty: Tensor) -> Tensor:
    return tensor if (tensor.stride(), tensor.dtype) == (empty.stride(), empty.dtype) else empty.copy_(tensor)
