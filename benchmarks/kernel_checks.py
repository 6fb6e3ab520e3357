"""Every schedule of every kernel that the models generate, against the kernel's reference."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import models
from benchmarks.bench import Bench, worst_error
from benchmarks.calls import Sample, samples
from benchmarks.cases import Case, Outcome, require
from benchmarks.workloads import static_cache, step_inputs
from fxfuse.accuracy import relative_error
from fxfuse.codegen.launch import bind
from fxfuse.ir.expr import apply, operand
from fxfuse.ir.reference import reference
from fxfuse.ir.specs import AttentionSpec, Branch, MatmulSpec, Operand, Output, Product, RowSpec, Span, Spec
from fxfuse.remarks import summary
from fxfuse.runtime import scratch, tuner
from fxfuse.runtime.schedules import Library, Schedule, Split, candidates, launches
from fxfuse.runtime.spans import SPANS


@dataclass(frozen=True)
class Shape:
    """A forward pass over `length` tokens, or with `step` the decode step after them. `slots` make the cache static."""

    batch: int
    length: int
    mask: Literal["padding", "holes", "none"] = "padding"
    step: bool = False
    slots: int = 0

    def suits(self, model: str) -> bool:
        return model in models.DECODERS or not (self.step or self.slots)


# No tile divides these sizes, and each is offered its own family of schedules. Over 256 keys, a step splits them.
SHAPES = {
    "padded": Shape(3, 37),
    "long": Shape(2, 301, "holes"),
    "unmasked": Shape(1, 23, "none"),
    "short": Shape(1, 7),
    "prompt": Shape(3, 37, slots=83),
    "static-step": Shape(3, 333, "holes", step=True, slots=601),
    "single-step": Shape(1, 149, step=True, slots=176),
    "split-step": Shape(1, 77, step=True, slots=272),
    "dynamic-step": Shape(3, 301, step=True),
}


def find_kernels(bench: Bench, name: str, attention: str, dtype: str, shape: str) -> Outcome:
    """A case for each kernel of the model."""
    model = bench.build(name, dtype, attention, layers=1)
    found = samples(model, inputs_of(model, SHAPES[shape]))
    cases = tuple(Case(f"{sample}/{dtype}", partial(check_kernel, bench, sample)) for sample in found)
    return Outcome({"kernels": [case.name for case in cases]}, cases)


def inputs_of(model: Any, shape: Shape) -> dict[str, Any]:
    length = min(shape.length, model.config.get_text_config().max_position_embeddings)
    inputs: dict[str, Any] = models.padded_batch(model, shape.batch, length)
    mask = inputs["attention_mask"]
    if shape.mask == "holes":  # the first row stays solid
        mask[1:, 2::7] = 0
    elif shape.mask == "none":
        del inputs["attention_mask"]
    if shape.slots and shape.step:
        return step_inputs(model, mask, shape.slots)
    if shape.slots:
        return inputs | {"past_key_values": static_cache(model, shape.batch, shape.slots)}
    if not shape.step:
        return inputs
    return {
        "input_ids": inputs["input_ids"][:, -1:].clone(),
        "attention_mask": F.pad(mask, (0, 1), value=1),
        "past_key_values": model(**inputs).past_key_values,
    }


def check_kernel(bench: Bench, sample: Sample) -> Outcome:
    spec, tensors = sample.spec, sample.tensors(bench.device)
    expected = scratch.expected(spec, tensors)
    return check_schedules(bench, spec, tensors, expected, tuner.tolerance(spec, [*tensors, *expected]))


def check_schedules(
    bench: Bench, spec: Spec, tensors: Sequence[Tensor], expected: Sequence[Tensor], allowed: float
) -> Outcome:
    """`expected` holds the outputs, and then the cache slots that the call stores into."""
    device, errors, problems = bench.runner, {}, []

    def run(schedule: Schedule) -> list[Tensor]:
        call = bind(spec, tensors)
        scratch.spoil(call)
        return [*schedule.run(device, call), *scratch.written(spec, tensors)]

    with launches() as seen:
        for schedule in candidates(device, bind(spec, tensors), vendor=True):
            try:
                before, first = _other_slots(spec, tensors), run(schedule)
                require(_identical(_other_slots(spec, tensors), before), "it wrote to another slot of the cache")
                errors[str(schedule)] = error = worst_error(first, expected)
                require(error <= allowed, f"off by {error:.2e}, where {allowed:.2e} is allowed")
                # A generated kernel has no atomics, so any bit that moves is a race.
                for _ in range(0 if isinstance(schedule, Split | Library) else bench.reruns):
                    require(_identical(run(schedule), first), "the result changes from run to run")
            except Exception as failure:
                problems.append(f"{schedule}: {summary(failure)}")
    require(not problems, "; ".join(problems))
    return Outcome({"errors": errors, "allowed": allowed, "skeletons": sorted({each.spec.skeleton for each in seen})})


def _other_slots(spec: Spec, tensors: Sequence[Tensor]) -> list[Tensor]:
    positions = spec.split(tensors).positions if isinstance(spec, AttentionSpec) else None
    return [] if positions is None else [cache.index_fill(-2, positions, 0) for cache in tensors[1:3]]


def _identical(these: Sequence[Tensor], those: Sequence[Tensor]) -> bool:
    return all(torch.allclose(a.float(), b.float(), 0, 0, equal_nan=True) for a, b in zip(these, those, strict=True))


def check_spans(bench: Bench, kind: str) -> Outcome:
    """A "boolean" or an "additive" mask's summary as it is compiled, against a walk along each row.

    An attention's reference reads the same spans as its kernel, so a wrong one would not show there.
    """
    rows, keys = 40, 301
    index, bounds = torch.arange(keys), torch.randint(keys + 1, (rows, 2)).sort().values
    seen = (bounds[:, :1] <= index) & (index < bounds[:, 1:])
    seen[::3] &= torch.rand(keys) < 0.8
    seen[1], seen[2] = False, True
    is_finite = kind == "additive"
    mask = torch.where(seen, 0.0, torch.finfo(torch.bfloat16).min).bfloat16() if is_finite else seen
    summarise = torch.compile(
        lambda mask: SPANS(mask, [], [], [], mask.shape[-1], is_finite, mask.device),
        backend=bench.compiler,
        dynamic=True,
        fullgraph=True,
    )
    for row, span in zip(seen, summarise(mask.to(bench.device)).tolist(), strict=True):
        if live := index[row].tolist():
            wanted = [live[0], live[-1] + 1, Span.SOLID if len(live) == live[-1] + 1 - live[0] else Span.MIXED]
            require(span == wanted, f"a span is {span}, and not {wanted}")
        else:
            require(span[0] >= span[1] and (span[2] == Span.UNSURE) == is_finite, f"a row with no key has {span}")
    return Outcome()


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
