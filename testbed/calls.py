"""The calls of fused ops that a model makes, in a form from which another process can make them again."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import fxfuse
from fxfuse.codegen.kernel import Call, Spec, reference
from fxfuse.ir.limits import FLOATS
from fxfuse.runtime.tuning import tuner
from fxfuse.runtime.tuning.chooser import Chooser
from testbed.checks import require
from testbed.training import step


@dataclass(frozen=True)
class Layout:
    """A tensor with the bytes of `content`, or else with random values."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    content: bytes | None = field(default=None, repr=False)

    @classmethod
    def of(cls, tensor: Tensor, *, keep: bool) -> Layout:
        memory = tensor.detach().as_strided((extent(tensor.shape, tensor.stride()),), (1,))
        content = memory.cpu().view(torch.uint8).numpy().tobytes() if keep else None
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, content)

    def tensor(self, device: torch.device) -> Tensor:
        if self.content is None:
            memory = torch.randn(extent(self.shape, self.strides), device=device) * (
                30 if self.dtype == torch.int8 else 1
            )
        else:
            memory = torch.frombuffer(bytearray(self.content), dtype=self.dtype).to(device)
        return memory.to(self.dtype).as_strided(self.shape, self.strides)


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


@dataclass(frozen=True)
class Sample:
    """One call. Activations, weights and caches are drawn anew. A mask, its spans, the positions and the rotary tables
    must agree with each other, so they keep the values that the model gave them.
    """

    kernel: str
    spec: Spec
    layouts: tuple[Layout, ...]

    @classmethod
    def of(cls, call: Call) -> Sample:
        drawn = call.spec.free_tensors or len(call.tensors)
        layouts = (
            Layout.of(t, keep=i >= drawn or not (t.is_floating_point() or t.dtype == torch.int8))
            for i, t in enumerate(call.tensors)
        )
        return cls(call.source.name, call.spec, tuple(layouts))

    def __str__(self) -> str:
        """By content, so that layers and models which share a call share its name."""
        digest = hashlib.sha256(repr((self.spec, self.layouts)).encode()).hexdigest()[:6]
        return f"{self.kernel}/{'x'.join(map(str, self.layouts[0].shape))}/{digest}"

    def tensors(self, device: torch.device) -> list[Tensor]:
        tensors = [layout.tensor(device) for layout in self.layouts]
        weights = [linear.weight for linear in self.spec.linears(tensors)]
        if all(weight.dtype in FLOATS for weight in weights):
            for weight in weights:
                weight.mul_(weight.shape[1] ** -0.5)  # or every activation would saturate
        else:
            for scale in (t for t in tensors if t.dtype == torch.float32):
                scale.mul_(0.01)  # or a quantised product would overflow fp16
        return tensors if weights else tuner.test_inputs(self.spec, tensors)


def samples(model: Any, inputs: dict[str, Any], *, precision: Any = None, trains: bool = False) -> list[Sample]:
    """The distinct calls of one pass or step. References run in place of the kernels, which are not yet trusted."""
    found: dict[str, Sample] = {}

    def record(_chooser: Chooser, _device: object, call: Call) -> list[Tensor]:
        sample = Sample.of(call)
        found.setdefault(str(sample), sample)
        return reference(sample.spec, call.tensors)

    fxfuse.optimize(model, kernels="triton", compiler="eager", cuda_graphs=False, precision=precision, strict=True)
    with mock.patch.multiple(Chooser, run=record, repeat=lambda *_: None), torch.set_grad_enabled(trains):
        step(model, (), inputs) if trains else model(**inputs)
    fxfuse.restore(model)
    require(found, "nothing was fused")
    return list(found.values())
