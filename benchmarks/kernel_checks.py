"""Every schedule of every kernel that the models generate, against the kernel's reference."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import models
from benchmarks.bench import Bench
from benchmarks.cases import Case, Outcome, require
from fxfuse.accuracy import relative_error
from fxfuse.codegen.launch import bind
from fxfuse.ir.expr import apply, operand
from fxfuse.ir.reference import reference
from fxfuse.ir.specs import AttentionSpec, Branch, KernelSpec, MatmulSpec, Operand, Output, Product, RowSpec, Spec
from fxfuse.options import Options
from fxfuse.remarks import summary
from fxfuse.runtime import tuner
from fxfuse.runtime.schedules import Fused, candidates
from fxfuse.survey import survey

# Batch and length. No tile divides them, and each is offered its own family of tiles.
SHAPES = {"padded": (3, 37), "step": (3, 149), "long": (2, 301), "unmasked": (1, 23)}


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


def find_kernels(bench: Bench, name: str, attention: str, dtype: str, shape: str) -> Outcome:
    """A case for each kernel of the model. It is named by content, so that models which share it check it once."""
    model = bench.build(name, dtype, attention, layers=1)
    journal = survey(model, (), _inputs(model, shape), Options(kernels="triton", strict=True))
    require(journal.uses, "nothing was fused")
    cases = {}
    for use in journal.uses:
        layouts = [Layout(tuple(t.shape), t.stride(), t.dtype) for t in use.tensors]
        sizes = "x".join(map(str, layouts[0].shape))
        label = f"{use.op.source.name}/{dtype}/{sizes}/{hashlib.sha256(repr(layouts).encode()).hexdigest()[:6]}"
        cases[label] = Case(label, partial(check_kernel, bench, use.op.spec, layouts))
    return Outcome({"kernels": list(cases)}, tuple(cases.values()))


def _inputs(model: Any, shape: str) -> dict[str, Any]:
    if shape == "step" and not model.can_generate():
        return models.padded_batch(model, 1, 7)  # as few rows as a decoder's step has
    batch, length = SHAPES[shape]
    inputs = models.padded_batch(model, batch, min(length, model.config.get_text_config().max_position_embeddings))
    if shape == "unmasked":
        del inputs["attention_mask"]
    if shape != "step":
        return inputs
    return {
        "input_ids": inputs["input_ids"][:, -1:].clone(),
        "attention_mask": F.pad(inputs["attention_mask"], (0, 1), value=1),
        "past_key_values": model(**inputs).past_key_values,
    }


def check_kernel(bench: Bench, spec: Spec, layouts: Sequence[Layout]) -> Outcome:
    tensors = [_random(layout, bench.device) for layout in layouts]
    if isinstance(spec, MatmulSpec):
        for weight in (weight for part in spec.split(tensors) for weight in part.weights):
            weight.mul_(weight.shape[1] ** -0.5)  # or every activation would saturate
    elif isinstance(spec, AttentionSpec):
        tensors[3:] = [_as_mask(t) if t.dim() and t.shape[-1] > 1 else t.abs() for t in tensors[3:]]
    expected = reference(spec, tensors, exact=True)
    return check_schedules(bench, spec, tensors, expected, tuner.tolerance(spec, [*tensors, *expected]))


def _random(layout: Layout, device: torch.device) -> Tensor:
    extent = 1 + sum((size - 1) * stride for size, stride in zip(layout.shape, layout.strides, strict=True))
    values = torch.randn(extent, device=device)
    values = values if layout.dtype.is_floating_point else values > 0
    return values.to(layout.dtype).as_strided(layout.shape, layout.strides)


def _as_mask(tensor: Tensor) -> Tensor:
    """Random holes, after left padding: whole tiles of keys are masked before the first one counts."""
    tensor[..., : tensor.shape[-1] // 2].fill_(0)
    tensor[..., -1].fill_(1)
    if not tensor.is_floating_point():
        return tensor
    return torch.zeros_like(tensor).masked_fill(tensor <= 0, torch.finfo(tensor.dtype).min)


def check_schedules(
    bench: Bench, spec: Spec, tensors: Sequence[Tensor], expected: Sequence[Tensor], allowed: float
) -> Outcome:
    device = bench.runner
    errors, problems = {}, []
    for schedule in candidates(device, bind(spec, tensors), vendor=True):

        def run(schedule: Any = schedule) -> list[Tensor]:
            call = bind(spec, tensors)
            for output in call.outputs:
                output.fill_(math.nan)
            return list(schedule.run(device, call))

        try:
            first = run()
            errors[str(schedule)] = error = _error(first, expected)
            require(error <= allowed, f"off by {error:.2e}, where {allowed:.2e} is allowed")
            # A generated kernel has no atomics, so any bit that moves is a race.
            for _ in range((10 if bench.gpu else 1) if isinstance(schedule, Fused) else 0):
                same = (torch.allclose(a, b, 0, 0, equal_nan=True) for a, b in zip(run(), first, strict=True))
                require(all(same), "the result changes from run to run")
        except Exception as failure:
            problems.append(f"{schedule}: {summary(failure)}")
    require(not problems, "; ".join(problems))
    return Outcome({"errors": errors, "allowed": allowed})


def _error(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """In the 2-norm or the maximum norm, whichever is worse: the first would hide one wrong element in millions."""
    worst = tuner.disagreement(actual, expected)
    for got, want in zip(actual, expected, strict=True):
        got, want = (t.float().nan_to_num(0.0, 0.0, 0.0) for t in (got, want))
        worst = max(worst, ((got - want).abs().max() / want.abs().max().clamp_min(1e-30)).item())
    return worst


def check_nan_survives(bench: Bench) -> Outcome:
    """Compiled, Triton's default maximum and minimum drop NaN. Interpreted, they keep it."""
    outputs = tuple(Output(apply(op, operand(0), 0.0), torch.float32) for op in ("maximum", "minimum"))
    x = torch.randn(5, 77, device=bench.device)
    x[:, ::3] = math.nan
    spec = RowSpec((Operand(torch.float32),), outputs)
    return check_schedules(bench, spec, [x], [x.clamp(min=0), x.clamp(max=0)], 0.0)


def check_no_tf32(bench: Bench, skeleton: str) -> Outcome:
    """Against fp64, with a limit that TF32's ten bits miss thirty times over."""
    q, k, v = torch.randn(3, 1, 2, 37, 64, device=bench.device)
    spec: Spec
    if skeleton == "matmul":
        identity = RowSpec((Operand(torch.float32),), (Output(operand(0), torch.float32),))
        spec = MatmulSpec(torch.float32, 1, (Branch((Product(0, bias=False),), identity),))
        tensors, exact = [q, k[0, 0]], q.double() @ k[0, 0].double().T
    else:
        spec = AttentionSpec(operand(0) * 0.125, (), torch.float32, torch.float32)
        tensors, exact = [q, k, v], (q.double() @ k.double().mT * 0.125).softmax(-1) @ v.double()
    require(relative_error(reference(spec, tensors)[0], exact) < 1e-5, "torch itself is set to use TF32")
    return check_schedules(bench, spec, tensors, [exact.float()], 1e-5)
