"""The attributes that an optimised model gets. transformers still prepares each call, and only its loop is replaced."""

from __future__ import annotations

import functools
import logging
import types
from collections.abc import Callable
from typing import Any

import torch
from transformers import GenerationMixin

from fxfuse.integrations.generation.caches import Caches, Slots
from fxfuse.integrations.generation.eligibility import obstacles_in_call, obstacles_in_model
from fxfuse.integrations.generation.loop import decode
from fxfuse.integrations.generation.request import Request
from fxfuse.optimized import OptimizedForward
from fxfuse.remarks import Kind, Remark, summary

log = logging.getLogger("fxfuse")

_STOCK = "generate runs its stock loop: "


class AlreadyCompiled:
    """In the place of `get_compiled_call`, through which transformers compiles the steps on a static cache."""

    def __init__(self, model: Any) -> None:
        self.model = model

    def __call__(self, compile_config: Any = None) -> Any:
        return self.model.__call__


class OptimizedGenerate:
    def __init__(self, model: Any) -> None:
        self.model, self.caches = model, Caches()

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return types.MethodType(type(self.model).generate, self.model)

    def __getattr__(self, name: str) -> Any:
        if name in ("__name__", "__qualname__", "__self__"):
            return getattr(self.__wrapped__, name)
        raise AttributeError(name)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has no idle cache."""
        return type(self), (self.model,)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # Code from the user or the Hub must be given the model itself. `custom_generate` is the eleventh argument.
        is_custom = len(args) > 10 or kwargs.get("custom_generate") or kwargs.get("trust_remote_code")
        is_custom = is_custom or type(self.model).generate is not GenerationMixin.generate
        if is_custom or not isinstance(forward := self.model.forward, OptimizedForward):
            return self.__wrapped__(*args, **kwargs)
        return GenerationMixin.generate(_Steered(self.model, forward, self.caches), *args, **kwargs)


class _StockLoops(type):
    def __getattr__(cls, name: str) -> Any:
        """Beam search and every other loop runs on the model itself."""

        @functools.wraps(getattr(GenerationMixin, name))  # `generate` reads the signature
        def loop(self: _Steered, *args: Any, **kwargs: Any) -> Any:
            return getattr(type(self._model), name)(self._model, *args, **kwargs)

        return loop


class _Steered(metaclass=_StockLoops):
    """The model as `generate` sees it, because `generate` looks its loop up on the class.

    Passing the loop as `custom_generate` would lose the streamer and the tokenizer, and hide the mode.
    """

    def __init__(self, model: Any, forward: OptimizedForward, caches: Caches) -> None:
        self._model, self._forward, self._caches = model, forward, caches

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._model)

    def _sample(self, input_ids: Any, **kwargs: Any) -> Any:
        slots = None
        try:
            request = Request.of(input_ids, **kwargs)
            slots = self._slots_for(request)
        except torch.OutOfMemoryError:  # a dynamic cache takes its memory only as it fills
            self._note("declined", "there was no memory for a static cache")
        except Exception as error:
            if self._forward.options.strict:
                raise
            self._note("failed", summary(error))
        if slots is None:
            return type(self._model)._sample(self._model, input_ids, **kwargs)
        sequences = decode(self._model, request, slots)
        self._caches.give_back(slots)  # not after an error, which may be a lack of memory
        return sequences

    def _slots_for(self, request: Request) -> Slots | None:
        if reason := next(obstacles_in_call(self._model, request), None):
            log.debug("%s%s", _STOCK, reason)  # the caller's own choice, which is no news for the report
            return None
        if reason := next(obstacles_in_model(self._model, request), None):
            self._note("declined", reason)
            return None
        if (slots := self._caches.take(self._model, request)) is None:
            self._note("declined", "the model does not put plain keys and values into each layer of a static cache")
        return slots

    def _note(self, kind: Kind, reason: str) -> None:
        self._forward.journal.note([Remark(kind, "generate", "", "", _STOCK + reason)])
