"""Registers each kernel spec as a `torch.library` op, which is how a kernel enters a graph."""

from __future__ import annotations

import hashlib
import threading
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from fxfuse.codegen import recompute
from fxfuse.codegen.kernel import Spec, kernel_for
from fxfuse.options import has_triton
from fxfuse.private import base_of, fallbacks, frames
from fxfuse.reports.remarks import Kind, UnfusedWarning
from fxfuse.reports.text import summary
from fxfuse.runtime import devices
from fxfuse.runtime.fingerprint import fingerprint
from fxfuse.runtime.tuning.chooser import Chooser, Decision

Kernels = Literal["auto", "triton", "torch"]
_SCHEMA = "(Tensor[] tensors) -> Tensor[]"
_WRITING_SCHEMA = "(Tensor q, Tensor(a!) k, Tensor(b!) v, Tensor[] others) -> Tensor"  # it cannot return a list


@dataclass(frozen=True)
class Policy:
    kernels: Kernels
    strict: bool
    # Whether a call may need gradients. Such an op runs no kernel itself, but calls other ops for both directions.
    differentiable: bool = False
    tune: bool | Literal["all"] = True
    recomputes: bool = False  # whether its backward pass may recompute the result of another such op
    is_returned: bool = False  # whether the graph returns a result, which the caller may change, so none is recomputed


class Op:
    def __init__(self, spec: Spec, policy: Policy) -> None:
        self.spec, self.policy, self.kernel = spec, policy, kernel_for(spec)
        self.source = self.kernel.source
        self.chooser = Chooser(vendor=policy.kernels == "auto", tune=policy.tune, strict=policy.strict)
        self.failures: dict[str, None] = {}
        self.parts: dict[Spec, Op] = {}  # the ops that a differentiable op has called
        content = repr((fingerprint(), spec, policy))
        self.runs_kernel = not policy.differentiable and policy.kernels != "torch"
        self.name = f"{spec.skeleton}_{hashlib.sha256(content.encode()).hexdigest()[:16]}"

        schema = _WRITING_SCHEMA if spec.writes_cache else _SCHEMA
        waits = spec.reference_waits and policy.kernels == "torch"
        _library.define(self.name + schema, tags=[torch.Tag.cudagraph_unsafe] * waits)
        self.overload = getattr(torch.ops.fxfuse, self.name).default
        if not self.runs_kernel:
            # Inductor decomposes an implicit op, and can then fuse its parts.
            run = self._run_for_autograd if policy.differentiable else self.kernel.reference
            _library.impl(self.name, self._in_schema(run), "CompositeImplicitAutograd")
            return
        _library.impl(self.name, self._in_schema(self.run), "CompositeExplicitAutograd")
        torch.library.register_fake(self.overload, self._in_schema(spec.allocate), lib=_library)
        fallbacks.register(self.overload, self.function)
        _with_kernels.add(self.overload)

    def __reduce__(self) -> tuple[Any, ...]:
        return op_for, (self.spec, self.policy)

    @property
    def function(self) -> Callable[..., Any]:
        """Takes the op's arguments, and runs its kernel without torch's dispatcher."""
        return self._run_writing if self.spec.writes_cache else self.run

    @property
    def problems(self) -> list[tuple[Kind, str]]:
        declined: list[tuple[Kind, str]] = [("declined", reason) for reason in self.chooser.problems()]
        of_parts = [problem for part in list(self.parts.values()) for problem in part.problems]
        return declined + [("failed", reason) for reason in list(self.failures)] + of_parts

    @property
    def decisions_of_parts(self) -> list[Decision]:
        """The tuning decisions of the ops in `parts`. Models share ops, so some may come from another model's calls."""
        return [decision for part in list(self.parts.values()) for decision in part.chooser.decisions]

    def run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        if (outputs := self.chooser.repeat(tensors)) is not None:
            return outputs
        if not all(tensor.numel() for tensor in tensors) or self._writes_out_of_range(tensors):
            return self.kernel.reference(tensors)
        call = self.kernel.bind(tensors)
        device = devices.device_for(tensors[0].device)
        try:
            return self.chooser.run(device, call)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            if self.policy.strict:
                raise
            self._fell_back(summary(error))
        return self.kernel.reference(tensors)

    def _run_writing(self, q: Tensor, k: Tensor, v: Tensor, others: Sequence[Tensor]) -> Tensor:
        return self.run([q, k, v, *others])[0]

    def _run_for_autograd(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        if frames.computes_tangents():  # in a graph from `rewrite`, which has no original to fall back to
            return self.kernel.reference(tensors)
        if self.policy.kernels == "torch" and self.kernel.trains_on_reference:
            return self.kernel.reference(tensors)
        with recompute.through(self._call if self.policy.recomputes else None):
            outputs = self.kernel.differentiable(self._call, tensors)
        recompute.forget(outputs if self.policy.is_returned else ())
        return outputs

    def _call(self, spec: Spec, tensors: Sequence[Tensor]) -> list[Tensor]:
        if (part := self.parts.get(spec)) is None:
            part = self.parts[spec] = op_for(
                spec, Policy(self.policy.kernels, self.policy.strict, tune=self.policy.tune)
            )
        outputs = [part.overload(*tensors[:3], tensors[3:])] if spec.writes_cache else part.overload(tensors)
        # PyTorch's ops may return a view, and autograd forbids writes to a view that a custom function returns.
        return [output if base_of(output) is output else output.detach() for output in outputs]

    def _in_schema(self, run: Callable[[Sequence[Tensor]], list[Tensor]]) -> Callable[..., Any]:
        if self.spec.writes_cache:
            return lambda q, k, v, others: run([q, k, v, *others])[0]
        return lambda tensors: run(tensors)

    def _writes_out_of_range(self, tensors: Sequence[Tensor]) -> bool:
        """Returns whether a CPU cache write is out of range, so the reference must raise. A GPU kernel asserts."""
        write = self.spec.cache_write(tensors)
        if write is None or not write.positions.is_cpu:
            return False
        return not all(0 <= position < write.caches[0].shape[-2] for position in write.positions.tolist())

    def _fell_back(self, cause: str) -> None:
        reason = f"kernel {self.source.name} did not run: {cause}"
        self.failures[reason] = None
        if cause not in _warned:  # one cause, such as a missing C compiler, tends to break every kernel
            _warned.add(cause)
            warnings.warn(f"fxfuse falls back to PyTorch's ops: {reason}", UnfusedWarning, stacklevel=2)


_library = torch.library.Library("fxfuse", "FRAGMENT")
_ops: dict[tuple[Spec, Policy], Op] = {}
_with_kernels: set[Any] = set()
_warned: set[str] = set()
_lock = threading.Lock()


def runs_kernel(target: Any) -> bool:
    """Returns whether a node's target is an op that launches generated kernels."""
    return target in _with_kernels


def kernels_on(device: torch.device, wanted: Kernels) -> Kernels:
    """Returns what the option `kernels` comes down to on `device`."""
    if wanted == "auto" and (device.type != "cuda" or not has_triton() or why_too_old(device)):
        return "torch"
    return wanted


def why_too_old(device: torch.device) -> str | None:
    if device.type != "cuda" or torch.version.hip or not torch.cuda.is_available():
        return None
    major, minor = torch.cuda.get_device_capability(device)
    if major >= 8:
        return None
    return (
        f"{device} has compute capability {major}.{minor}. Below 8.0 (sm_80) the generated kernels use no tensor cores "
        "and spill registers, so PyTorch's ops run in their place; kernels='triton' runs them anyway"
    )


def op_for(spec: Spec, policy: Policy) -> Op:
    with _lock:
        if (spec, policy) not in _ops:
            _ops[spec, policy] = Op(spec, policy)
        return _ops[spec, policy]
