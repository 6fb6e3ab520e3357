"""Each spec as a `torch.library` op, which is how a kernel enters a graph."""

from __future__ import annotations

import hashlib
import threading
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from fxfuse import __version__
from fxfuse.codegen.launch import bind
from fxfuse.codegen.source import generate
from fxfuse.ir.reference import reference
from fxfuse.ir.specs import Spec
from fxfuse.remarks import Kind, UnfusedWarning, summary
from fxfuse.runtime import devices
from fxfuse.runtime.chooser import Chooser
from fxfuse.torch_private import below_autograd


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

        _library.define(f"{self.name}(Tensor[] tensors) -> Tensor[]", tags=(torch.Tag.needs_exact_strides,))
        self.overload = getattr(torch.ops.fxfuse, self.name).default
        if policy.kernels == "torch":
            # An implicit op dissolves into its parts under Inductor, which can then fuse them.
            _library.impl(self.name, lambda tensors: reference(spec, tensors), "CompositeImplicitAutograd")
            return
        _library.impl(self.name, self.run, "CompositeExplicitAutograd")
        torch.library.register_fake(self.overload, lambda tensors: spec.allocate(tensors), lib=_library)
        if policy.differentiable:
            _library.impl(self.name, self._run_for_autograd, "Autograd")

    @property
    def setbacks(self) -> list[tuple[Kind, str]]:
        declined: list[tuple[Kind, str]] = [("declined", reason) for reason in self.chooser.setbacks()]
        return declined + [("failed", reason) for reason in list(self.failures)]

    def run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        if not all(tensor.numel() for tensor in tensors):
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
            return list(self.overload(tensors))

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
