"""Each spec as a `torch.library` op, which is how a kernel enters a graph."""

from __future__ import annotations

import hashlib
import threading
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from fxfuse import __version__
from fxfuse.codegen.launch import bind
from fxfuse.codegen.source import generate
from fxfuse.ir.reference import reference
from fxfuse.ir.specs import AttentionSpec, Spec, writes_cache
from fxfuse.remarks import Kind, UnfusedWarning, summary
from fxfuse.runtime import devices
from fxfuse.runtime.chooser import Chooser
from fxfuse.torch_private import below_autograd

_SCHEMA = "(Tensor[] tensors) -> Tensor[]"
_WRITING_SCHEMA = "(Tensor q, Tensor(a!) k, Tensor(b!) v, Tensor[] others) -> Tensor"  # which cannot return a list


@dataclass(frozen=True)
class Policy:
    kernels: Literal["auto", "triton", "torch"]
    strict: bool
    # Whether the op itself must notice a call that needs gradients. Under Dynamo a guard does, at no cost per op.
    differentiable: bool = False
    tune: bool = True


class Op:
    def __init__(self, spec: Spec, policy: Policy) -> None:
        self.spec, self.policy, self.source = spec, policy, generate(spec)
        self.chooser = Chooser(vendor=policy.kernels == "auto", tune=policy.tune, strict=policy.strict)
        self.failures: dict[str, None] = {}
        # Inductor's caches know an op by name alone, so the name covers all that decides its behaviour.
        content = repr((__version__, spec, policy, self.source.text))
        self.name = f"{spec.skeleton}_{hashlib.sha256(content.encode()).hexdigest()[:16]}"

        schema = _WRITING_SCHEMA if writes_cache(spec) else _SCHEMA
        _library.define(self.name + schema, tags=(torch.Tag.needs_exact_strides,))
        self.overload = getattr(torch.ops.fxfuse, self.name).default
        if policy.kernels == "torch":
            # An implicit op dissolves into its parts under Inductor, which can then fuse them.
            _library.impl(
                self.name, self._in_schema(lambda tensors: reference(spec, tensors)), "CompositeImplicitAutograd"
            )
            return
        _library.impl(self.name, self._in_schema(self.run), "CompositeExplicitAutograd")
        torch.library.register_fake(self.overload, self._in_schema(spec.allocate), lib=_library)
        if policy.differentiable:
            _library.impl(self.name, self._in_schema(self._run_for_autograd), "Autograd")

    @property
    def setbacks(self) -> list[tuple[Kind, str]]:
        declined: list[tuple[Kind, str]] = [("declined", reason) for reason in self.chooser.setbacks()]
        return declined + [("failed", reason) for reason in list(self.failures)]

    def run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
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
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            return reference(self.spec, tensors)
        with below_autograd():
            return [self.overload(*tensors[:3], tensors[3:])] if writes_cache(self.spec) else self.overload(tensors)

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
