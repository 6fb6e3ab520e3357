"""What `optimize` puts in the place of a model's `forward`."""

from __future__ import annotations

import types
import weakref
from collections.abc import Callable
from typing import Any

import torch

from fxfuse import torch_private
from fxfuse.backend import Compiler
from fxfuse.journal import Journal
from fxfuse.options import Options
from fxfuse.passes.capture import NEEDS_GRADIENTS
from fxfuse.remarks import Remark, summary


def _fxfuse_forward(model: torch.nn.Module, replaced: Callable[..., Any] | None, args: Any, kwargs: Any) -> Any:
    return type(model).forward(model, *args, **kwargs) if replaced is None else replaced(*args, **kwargs)


def own_entry() -> types.FunctionType:
    """`_fxfuse_forward` with its own code object, for which Dynamo keeps graphs and counts recompiles."""
    return types.FunctionType(_fxfuse_forward.__code__.replace(), _fxfuse_forward.__globals__, _fxfuse_forward.__name__)


class OptimizedForward:
    """An attribute of the one instance, so the class, the submodules and `state_dict` stay as they were.

    `replaced` is the `forward` that the instance itself had before, if it had one.
    """

    def __init__(self, model: torch.nn.Module, options: Options, replaced: Callable[..., Any] | None) -> None:
        self.model, self.options, self.replaced = model, options, replaced
        self.journal = Journal(model)
        self._untraceable = False
        entry = own_entry()
        compiler = Compiler(options, self.journal, entry=entry.__code__)
        self._compiled = torch.compile(entry, backend=compiler, dynamic=True)
        weakref.finalize(self, torch_private.forget_compiled, entry.__code__).atexit = False

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """`inspect.signature` follows this, and `generate` reads the signature."""
        return self.replaced or types.MethodType(type(self.model).forward, self.model)

    def __getattr__(self, name: str) -> Any:
        if name in ("__name__", "__qualname__", "__code__"):
            return getattr(self.__wrapped__, name)
        raise AttributeError(name)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of the model is optimised too, and compiles for itself."""
        return type(self), (self.model, self.options, self.replaced)

    @torch.compiler.disable  # an outer torch.compile must call this, not trace through it
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled() and any(parameter.requires_grad for parameter in self.model.parameters()):
            self.journal.note([NEEDS_GRADIENTS])
            return self.__wrapped__(*args, **kwargs)
        if self._untraceable:
            return self.__wrapped__(*args, **kwargs)
        try:
            with torch_private.dynamo_settings():
                return self._compiled(self.model, self.replaced, args, kwargs)
        except Exception as error:
            # After a graph break, a part of the call has had its effects, and must not run twice.
            if self.options.strict or not torch_private.failed_to_trace(error, _fxfuse_forward.__code__):
                raise
            failure = Remark("failed", "graph", "", "", f"Dynamo could not trace the model: {summary(error)}")
        output = self.__wrapped__(*args, **kwargs)  # if the fault is the caller's, this raises their own error
        self._untraceable = True
        self.journal.note([failure])
        return output
