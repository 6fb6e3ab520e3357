"""The schedules that call the vendor's attention kernels."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from fxfuse.codegen.attention.reference import as_sdpa, write_cache
from fxfuse.codegen.attention.spec import AttentionSpec
from fxfuse.codegen.heads.spec import HeadsSpec
from fxfuse.codegen.kernel import Call, Launcher, Schedule, reference, run_default
from fxfuse.private import kernels

_MAX_HEAD_SIZE = 256  # of FlashAttention and cuDNN


def through_sdpa(device: Launcher, call: Call) -> list[Tensor]:
    """Calls SDPA where possible. Generated kernels write the cache, and compute the query and the epilogue."""
    run = functools.partial(run_default, device)
    spec, tensors = write_cache(run, call.spec, call.tensors)
    named = spec.split(tensors)
    (q,) = run(HeadsSpec(spec.query), [named.q, *named.tables]) if spec.query else (named.q,)
    (out,) = reference(replace(spec, query=None, epilogue=None), replace(named, q=q, tables=[], gates=[]).flat())
    return [spec.with_epilogue(run, out, named.gates)]


def for_training(spec: AttentionSpec, tensors: Sequence[Tensor], *, backward: bool) -> list[Schedule]:
    """Returns schedules that call SDPA's kernels directly, to get the log-sum-exp. They allow only a causal mask."""
    if spec.statistics == "peak" or spec.operands or spec.solid_score or not (form := as_sdpa(spec)):
        return []
    q, _, v = tensors[:3]
    names = _allowed_on_cuda() if q.is_cuda and spec.dtype != torch.float32 else ["cpu"] * q.is_cpu
    if q.is_cuda and max(q.shape[-1], v.shape[-1]) > _MAX_HEAD_SIZE:
        return []
    if q.shape[-1] != v.shape[-1]:
        names = [name for name in names if name == "cudnn"]
    run = _backward if backward else _forward
    return [Schedule(f"vendor library, {name}", functools.partial(run, name, form[0])) for name in names]


def _allowed_on_cuda() -> list[str]:
    """Returns the SDPA backends that torch's settings allow. As in SDPA, deterministic mode rules out cuDNN."""
    cudnn = torch.backends.cuda.cudnn_sdp_enabled() and not torch.are_deterministic_algorithms_enabled()
    return ["cudnn"] * cudnn + ["flash"] * torch.backends.cuda.flash_sdp_enabled()


def _forward(name: str, scale: float, device: Launcher, call: Call) -> list[Tensor]:
    q, k, v = _factors(call.spec, call.tensors)
    out, log_total = kernels.forward(name, q, k, v, call.spec.causal, scale)
    return list(map(_with_layout_of, (out, F.pad(log_total, (0, 1), value=1.0)), call.outputs))


def _backward(name: str, scale: float, device: Launcher, call: Call) -> list[Tensor]:
    spec, named = call.spec.forward, call.spec.split(call.tensors)
    log_total, d_out = named.statistics[..., :1].contiguous(), _with_layout_of(named.d_out, torch.empty_like(named.out))
    results = kernels.backward(name, d_out, _factors(spec, call.tensors), named.out, log_total, spec.causal, scale)
    return list(map(_with_layout_of, results, call.outputs))


def _factors(spec: AttentionSpec, tensors: Sequence[Tensor]) -> list[Tensor]:
    q, k, v = (tensor.to(spec.dtype) for tensor in tensors[:3])
    if not len(q) == len(k) == len(v) or (spec.causal and q.shape[-2] != k.shape[-2]):
        raise ValueError("it takes no keys that are shared by the batch, and no causal mask that is not square")
    return [tensor if tensor.stride(-1) == 1 else tensor.contiguous() for tensor in (q, k, v)]


def _with_layout_of(tensor: Tensor, empty: Tensor) -> Tensor:
    return tensor if (tensor.stride(), tensor.dtype) == (empty.stride(), empty.dtype) else empty.copy_(tensor)
