"""Each spec as a `torch.library` op, which is how a kernel enters a graph."""

from __future__ import annotations

import hashlib
import threading
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from fxfuse.backward import with_gradients
from fxfuse.codegen.launch import bind
from fxfuse.codegen.matmul.fp8 import fp8_matmul
from fxfuse.codegen.source import generate
from fxfuse.ir.expr import RESULT
from fxfuse.ir.reference import reference
from fxfuse.ir.specs import AttentionSpec, MatmulSpec, Spec, writes_cache
from fxfuse.recipe import FP8Recipe
from fxfuse.remarks import Kind, UnfusedWarning, summary
from fxfuse.runtime import devices
from fxfuse.runtime.chooser import Chooser, Decision
from fxfuse.runtime.fingerprint import fingerprint
from fxfuse.torch_private import fallbacks, frames

_SCHEMA = "(Tensor[] tensors) -> Tensor[]"
_WRITING_SCHEMA = "(Tensor q, Tensor(a!) k, Tensor(b!) v, Tensor[] others) -> Tensor"  # which cannot return a list


@dataclass(frozen=True)
class Policy:
    kernels: Literal["auto", "triton", "torch"]
    strict: bool
    # Whether a call may need gradients. Such an op runs no kernel itself, but calls other ops for both directions.
    differentiable: bool = False
    tune: bool = True
    recipe: FP8Recipe | None = None  # of a differentiable matmul


class Op:
    def __init__(self, spec: Spec, policy: Policy) -> None:
        self.spec, self.policy, self.source = spec, policy, generate(spec)
        self.chooser = Chooser(vendor=policy.kernels == "auto", tune=policy.tune, strict=policy.strict)
        self.failures: dict[str, None] = {}
        self.parts: dict[Spec, Op] = {}  # those that a differentiable op has called
        content = repr((fingerprint(), spec, policy))
        self.name = f"{spec.skeleton}_{hashlib.sha256(content.encode()).hexdigest()[:16]}"

        schema = _WRITING_SCHEMA if writes_cache(spec) else _SCHEMA
        _library.define(self.name + schema)
        self.overload = getattr(torch.ops.fxfuse, self.name).default
        if policy.differentiable or policy.kernels == "torch":
            # An implicit op dissolves into its parts under Inductor, which can then fuse them.
            run = self._run_for_autograd if policy.differentiable else lambda tensors: reference(spec, tensors)
            _library.impl(self.name, self._in_schema(run), "CompositeImplicitAutograd")
            return
        _library.impl(self.name, self._in_schema(self.run), "CompositeExplicitAutograd")
        torch.library.register_fake(self.overload, self._in_schema(spec.allocate), lib=_library)
        fallbacks.register(self.overload, self._in_schema(self.run) if writes_cache(spec) else self.run)

    @property
    def setbacks(self) -> list[tuple[Kind, str]]:
        declined: list[tuple[Kind, str]] = [("declined", reason) for reason in self.chooser.setbacks()]
        of_parts = [setback for part in list(self.parts.values()) for setback in part.setbacks]
        return declined + [("failed", reason) for reason in list(self.failures)] + of_parts

    @property
    def decisions_of_parts(self) -> list[Decision]:
        """A backward pass runs outside the model's call, so these may be another model's too."""
        return [decision for part in list(self.parts.values()) for decision in part.chooser.decisions]

    def run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        if (outputs := self.chooser.repeat(tensors)) is not None:
            return outputs
        if not all(tensor.numel() for tensor in tensors) or self._writes_out_of_range(tensors):
            return reference(self.spec, tensors)
        call = bind(self.spec, tensors, self.source)
        device = devices.device_for(tensors[0].device)
        try:
            return self.chooser.run(device, call)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            if self.policy.strict:
                raise
            self._fell_back(summary(error))
        return reference(self.spec, tensors)

    def _run_for_autograd(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        if frames.computes_tangents():  # in a graph from `rewrite`, which has no original to fall back to
            return reference(self.spec, tensors)
        if self.policy.recipe and isinstance(self.spec, MatmulSpec):
            return fp8_matmul(self._call, self.spec, tensors, self.policy.recipe)
        if not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)):
            return self._call(self.spec, tensors)
        if self.policy.kernels == "torch" and isinstance(self.spec, AttentionSpec) and self.spec.finish == RESULT:
            return reference(self.spec, tensors)  # which is SDPA where it can be, with a backward pass of its own
        return with_gradients(self._call, self.spec, tensors)

    def _call(self, spec: Spec, tensors: Sequence[Tensor]) -> list[Tensor]:
        if (part := self.parts.get(spec)) is None:
            part = self.parts[spec] = op_for(spec, replace(self.policy, differentiable=False, recipe=None))
        return [part.overload(*tensors[:3], tensors[3:])] if writes_cache(spec) else part.overload(tensors)

    def _in_schema(self, run: Callable[[Sequence[Tensor]], list[Tensor]]) -> Callable[..., Any]:
        if writes_cache(self.spec):
            return lambda q, k, v, others: run([q, k, v, *others])[0]
        return lambda tensors: run(tensors)

    def _writes_out_of_range(self, tensors: Sequence[Tensor]) -> bool:
        """Then the reference raises torch's own error. On a GPU, where asking would wait, the kernel asserts."""
        positions = self.spec.split(tensors).positions if isinstance(self.spec, AttentionSpec) else None
        if positions is None or not positions.is_cpu:
            return False
        return not all(0 <= position < tensors[1].shape[-2] for position in positions.tolist())

    def _fell_back(self, cause: str) -> None:
        reason = f"kernel {self.source.name} did not run: {cause}"
        self.failures[reason] = None
        if cause not in _warned:  # one cause, such as a missing C compiler, tends to break every kernel
            _warned.add(cause)
            warnings.warn(f"fxfuse falls back to PyTorch's ops: {reason}", UnfusedWarning, stacklevel=2)


_library = torch.library.Library("fxfuse", "FRAGMENT")
_ops: dict[tuple[Spec, Policy], Op] = {}
_warned: set[str] = set()
_lock = threading.Lock()


def op_for(spec: Spec, policy: Policy) -> Op:
    with _lock:
        if (spec, policy) not in _ops:
            _ops[spec, policy] = Op(spec, policy)
        return _ops[spec, policy]
