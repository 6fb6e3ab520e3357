"""Overrides `generate` on an optimised model. transformers still prepares each call; only its loop is replaced."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import torch
from transformers import GenerationMixin

from fxfuse.compat import picklable
from fxfuse.frontend.optimized import Attribute, Optimization, optimization_of, unfused
from fxfuse.integrations.generation.caches import CachePool, ReusableCache
from fxfuse.integrations.generation.eligibility import obstacles_in_call, obstacles_in_model
from fxfuse.integrations.generation.loop import decode
from fxfuse.integrations.generation.request import Request
from fxfuse.integrations.generation.time_limit import TimedCriteria
from fxfuse.reports.remarks import Kind, Remark
from fxfuse.reports.text import summary

_STOCK = "generate runs its stock loop: "
_SEPARATE = "generate chooses each token outside the CUDA graph: "
_CRITERIA = "_get_stopping_criteria"


@picklable
class AlreadyCompiled(Attribute):
    """Overrides `get_compiled_call`, so that transformers does not compile an optimised model's steps again."""

    def __call__(self, compile_config: Any = None) -> Any:
        return self.model.__call__


@picklable
class OptimizedGenerate(Attribute):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.caches = CachePool()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # Code from the user or the Hub must be given the model itself. `custom_generate` is the eleventh argument.
        is_custom = len(args) > 10 or kwargs.get("custom_generate") or kwargs.get("trust_remote_code")
        is_custom = is_custom or type(self.model).generate is not GenerationMixin.generate
        optimization = optimization_of(self.model)
        if optimization is None:
            return self.__wrapped__(*args, **kwargs)
        # It is set here and not by `install`, so that a model from an older pickle gets it too.
        if not isinstance(own := vars(self.model).get(_CRITERIA), TimedCriteria):
            vars(self.model)[_CRITERIA] = TimedCriteria(self.model, _CRITERIA, own)
        proxy = _FastLoopProxy(self.model, optimization, self.caches)
        if self._disables_compile(*args, **kwargs):
            proxy._note("declined", "disable_compile is set, so the model runs unfused too")
            with unfused():
                return self.__wrapped__(*args, **kwargs)
        if is_custom:
            proxy._note("declined", "the model or the call has its own generate")
            return self.__wrapped__(*args, **kwargs)
        return GenerationMixin.generate(proxy, *args, **kwargs)

    def _disables_compile(self, inputs: Any = None, generation_config: Any = None, *_: Any, **kwargs: Any) -> bool:
        configs = (generation_config, getattr(self.model, "generation_config", None))
        settings = (kwargs.get("disable_compile"), *(getattr(each, "disable_compile", None) for each in configs))
        return next((bool(setting) for setting in settings if setting is not None), False)


class _StockLoopLookup(type):
    def __getattr__(cls, name: str) -> Any:
        """Returns the stock version of any other decoding loop, such as beam search, which runs on the real model."""

        @functools.wraps(getattr(GenerationMixin, name))  # `generate` reads the signature
        def loop(self: _FastLoopProxy, *args: Any, **kwargs: Any) -> Any:
            self._note("declined", f"the mode is {name.strip('_').replace('_', ' ')}")
            return _stock_loop(self._model, name, *args, **kwargs)

        return loop


def _stock_loop(model: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Runs transformers' own loop. It restores the all-ones mask that 5.27 drops, or each graph would compile twice."""
    length = getattr(kwargs.get("generation_config"), "_mask_length", None)
    was_dropped = length and kwargs.get("attention_mask", ...) is None and not model.config.is_encoder_decoder
    if args and was_dropped and model.config._attn_implementation in ("sdpa", "eager"):
        kwargs["attention_mask"] = args[0].new_ones((len(args[0]), length), dtype=torch.long)
    return getattr(type(model), name)(model, *args, **kwargs)


class _FastLoopProxy(metaclass=_StockLoopLookup):
    """A proxy for the model whose `_sample` is the fast loop. `generate` looks its loop up on the class.

    Passing the loop as `custom_generate` would lose the streamer and the tokenizer, and hide the mode.
    """

    def __init__(self, model: Any, optimization: Optimization, caches: CachePool) -> None:
        self._model, self._optimization, self._caches = model, optimization, caches

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._model)

    def _sample(self, input_ids: Any, **kwargs: Any) -> Any:
        kv_cache = None
        try:
            request = Request.of(input_ids, **kwargs)
            kv_cache = self._cache_for(request)
        except torch.OutOfMemoryError:  # a dynamic cache takes its memory only as it fills
            self._note("declined", "there was no memory for a static cache")
        except Exception as error:
            if self._optimization.options.strict:
                raise
            self._note("failed", summary(error))
        if kv_cache is None:
            return _stock_loop(self._model, "_sample", input_ids, **kwargs)
        sequences = decode(self._model, request, kv_cache, self._note_separate_choice)
        self._caches.release(kv_cache)  # not after an error, which may be a lack of memory
        return sequences

    def _cache_for(self, request: Request) -> ReusableCache | None:
        obstacles = itertools.chain(obstacles_in_call(self._model, request), obstacles_in_model(self._model, request))
        if reason := next(obstacles, None):
            self._note("declined", reason)
            return None
        if (kv_cache := self._caches.acquire(self._model, request)) is None:
            self._note("declined", "the model does not put plain keys and values into each layer of a static cache")
        return kv_cache

    def _note_separate_choice(self, cause: str | Exception) -> None:
        if isinstance(cause, str):
            self._note("declined", cause, _SEPARATE)
        elif isinstance(cause, torch.OutOfMemoryError):
            self._note("declined", "there was no memory for another graph", _SEPARATE)
        elif self._optimization.options.strict:
            raise cause
        else:
            self._note("failed", f"the capture raised {summary(cause)}", _SEPARATE)

    def _note(self, kind: Kind, reason: str, effect: str = _STOCK) -> None:
        self._optimization.log_of(self._model).note([Remark(kind, "generate", "", "", effect + reason)])
