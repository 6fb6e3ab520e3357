"""The schedules that call the vendor's attention kernels."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from fxfuse.codegen.attention.reference import as_sdpa, write_cache
from fxfuse.codegen.attention.spec import AttentionSpec, AttentionTensors
from fxfuse.codegen.heads.spec import HeadsSpec
from fxfuse.codegen.kernel import Call, Launcher, Schedule, reference, run_default
from fxfuse.ir.expr import operands_in
from fxfuse.private import kernels

_MAX_HEAD_SIZE = 256  # of FlashAttention and cuDNN
_MAX_MASK = 4096 * 4096  # the queries times the keys of a mask that is built only for SDPA


def for_inference(spec: AttentionSpec, tensors: Sequence[Tensor]) -> list[Schedule]:
    """Returns the schedule that calls SDPA, unless that needs a large mask which the graph no longer builds."""
    named = spec.split(tensors)
    scores = named.spans is not None and named.spans.shape[-2:-1].numel() * named.k.shape[-2]
    is_dense = any(operand.rows and operand.columns for operand in spec.operands)
    return [Schedule("vendor library", _through_sdpa)] if is_dense or scores <= _MAX_MASK else []


def _through_sdpa(device: Launcher, call: Call) -> list[Tensor]:
    """Calls SDPA where possible. Generated kernels write the cache, and compute the query and the epilogue."""
    run = functools.partial(run_default, device)
    spec, tensors = write_cache(run, call.spec, call.tensors)
    named = spec.split(tensors)
    (q,) = run(HeadsSpec(spec.query), [named.q, *named.tables]) if spec.query else (named.q,)
    (out,) = reference(replace(spec, query=None, epilogue=None), replace(named, q=q, tables=[], gates=[]).flat())
    return [spec.with_epilogue(run, out, named.gates)]


def for_training(spec: AttentionSpec, tensors: Sequence[Tensor], *, backward: bool) -> list[Schedule]:
    """Returns schedules that call SDPA's kernels directly, to get the log-sum-exp.

    All take a causal mask. FlashAttention also takes a window, and the others a padding mask as a bias.
    """
    q, _, v = tensors[:3]
    if (window := _window(spec, tensors)) is None or not (form := as_sdpa(_unmasked(spec))):
        return []
    names = _allowed_on_cuda() if q.is_cuda and spec.dtype != torch.float32 else ["cpu"] * q.is_cpu
    if q.is_cuda and max(q.shape[-1], v.shape[-1]) > _MAX_HEAD_SIZE:
        return []
    if q.shape[-1] != v.shape[-1]:
        names = [name for name in names if name == "cudnn"]
    if window not in kernels.PLAIN_WINDOWS:
        names = [name for name in names if name == "flash"]
    if spec.operands:
        names = [name for name in names if name != "flash"]
    run = _backward if backward else _forward
    return [Schedule(f"vendor library, {name}", functools.partial(run, name, form[0])) for name in names]


def with_padding(spec: AttentionSpec, named: AttentionTensors[Tensor]) -> AttentionTensors[Tensor]:
    """Pads the first sequence on the left, since a mask of ones would not show that the vendor's kernel misreads it."""
    if named.spans is None or not _is_padded(spec):
        return named
    seen, spans, count = named.operands[0].clone(), named.spans.clone(), min(named.k.shape[-2] // 8, 130)
    seen[(None,) * (4 - seen.dim())][0, ..., :count] = False
    spans[(None,) * (4 - spans.dim())][0, ..., 0].clamp_(min=count)
    return replace(named, operands=[seen], spans=spans)


def _is_padded(spec: AttentionSpec) -> bool:
    """Returns whether the spec's one operand is the mask beside its window, and is the same for heads and queries."""
    only_masks = spec.window is not None and operands_in(_unmasked(spec).score, spec.weight, spec.finish) == [0]
    return only_masks and [operand.rows for operand in spec.operands] == [False]


def _unmasked(spec: AttentionSpec) -> AttentionSpec:
    return replace(spec, score=spec.solid_score or spec.score)


def _window(spec: AttentionSpec, tensors: Sequence[Tensor]) -> kernels.Window | None:
    """Returns the window that is the whole mask beside any padding, without a side that hides nothing in this call."""
    if spec.statistics == "peak" or (spec.operands and not _is_padded(spec)):
        return None
    if spec.solid_score is None:
        return None, 0 if spec.causal else None
    queries, keys = (tensor.shape[-2] for tensor in tensors[:2])
    if spec.window is None or (queries != keys and spec.window != (None, None)):
        return None
    before, after = (None if reach is None or reach >= max(keys - 1, 1) else reach for reach in spec.window)
    return (before, after) if min(before or 0, after or 0) >= 0 else None  # FlashAttention reads -1 as no limit


def _allowed_on_cuda() -> list[str]:
    """Returns the SDPA backends that torch's settings allow. As in SDPA, deterministic mode rules out cuDNN."""
    cudnn = torch.backends.cuda.cudnn_sdp_enabled() and not torch.are_deterministic_algorithms_enabled()
    return ["cudnn"] * cudnn + ["flash"] * torch.backends.cuda.flash_sdp_enabled()


def _forward(name: str, scale: float, device: Launcher, call: Call) -> list[Tensor]:
    q, k, v = _factors(call.spec, call.tensors)
    mask, is_empty = _mask(call.spec, call.tensors)
    out, log_total = kernels.forward(name, q, k, v, mask, scale)
    if is_empty is not None:  # the kernels do not agree on a query that sees no key
        out, log_total = out.masked_fill_(is_empty, 0.0), log_total.masked_fill(is_empty, -math.inf)
    return list(map(_with_layout_of, (out, F.pad(log_total, (0, 1), value=1.0)), call.outputs))


def _backward(name: str, scale: float, device: Launcher, call: Call) -> list[Tensor]:
    spec, named = call.spec.forward, call.spec.split(call.tensors)
    mask, is_empty = _mask(spec, call.tensors)
    log_total, d_out = named.statistics[..., :1].contiguous(), _with_layout_of(named.d_out, torch.empty_like(named.out))
    if is_empty is not None:  # `exp(-inf - 0)` then gives each key the weight 0
        log_total = log_total.masked_fill(is_empty, 0.0)
    results = kernels.backward(name, d_out, _factors(spec, call.tensors), named.out, log_total, mask, scale)
    return list(map(_with_layout_of, results, call.outputs))


def _mask(spec: AttentionSpec, tensors: Sequence[Tensor]) -> tuple[kernels.Mask, Tensor | None]:
    """Returns the mask as the vendor's kernels take it, and with padding, which queries see no key."""
    window = _window(spec, tensors)
    assert window is not None
    if not spec.operands:
        return kernels.Mask(window), None
    seen, keys = tensors[3], tensors[1].shape[-2]
    bias = seen.new_zeros((len(seen), 1, 1, keys + -keys % 16), dtype=spec.dtype)[..., :keys]  # with aligned rows
    mask = kernels.Mask(window, bias.masked_fill_(~seen, -math.inf))
    return mask, (seen.cumsum(-1).mT if mask.is_causal else seen.sum(-1, keepdim=True)) == 0


def _factors(spec: AttentionSpec, tensors: Sequence[Tensor]) -> list[Tensor]:
    q, k, v = (tensor.to(spec.dtype) for tensor in tensors[:3])
    if not len(q) == len(k) == len(v) or (spec.causal and q.shape[-2] != k.shape[-2]):
        raise ValueError("it takes no keys that are shared by the batch, and no causal mask that is not square")
    return [tensor if tensor.stride(-1) == 1 else tensor.contiguous() for tensor in (q, k, v)]


def _with_layout_of(tensor: Tensor, empty: Tensor) -> Tensor:
    return tensor if (tensor.stride(), tensor.dtype) == (empty.stride(), empty.dtype) else empty.copy_(tensor)
