"""Overrides `generate` on an optimised model. transformers still prepares each call; only its loop is replaced."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from transformers import DynamicCache, GenerationMixin

from fxfuse.compat import picklable
from fxfuse.frontend.optimized import Attribute, Optimization, optimization_of, unfused
from fxfuse.integrations.generation import arguments, eligibility, trials
from fxfuse.integrations.generation.arguments import Arguments
from fxfuse.integrations.generation.loop import decode
from fxfuse.integrations.generation.other_modes import ASSISTED_DECODING, BEAM_SEARCH, OnStaticCache
from fxfuse.integrations.generation.pool import CachePool
from fxfuse.integrations.generation.proxy import Proxy
from fxfuse.integrations.generation.request import Declined, Request, cached_tokens, decoder_part
from fxfuse.integrations.generation.steps import Steps
from fxfuse.integrations.generation.time_limit import TimedCriteria
from fxfuse.integrations.parts import derives_from, is_stock
from fxfuse.reports.remarks import Kind, Remark
from fxfuse.reports.text import summary

_STOCK = "generate runs its stock loop: "
_SEPARATE = "generate chooses each token outside the CUDA graph: "
_DYNAMIC = "generate keeps its dynamic cache, so its steps are not replayed: "
_CRITERIA = "_get_stopping_criteria"

T = TypeVar("T")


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
        generate = type(self.model).generate
        wraps_generic = derives_from(self.model, "WhisperGenerationMixin") and is_stock(generate)
        is_custom = is_custom or not (generate is GenerationMixin.generate or wraps_generic)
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
        return generate(proxy, *args, **kwargs)

    def _disables_compile(self, inputs: Any = None, generation_config: Any = None, *_: Any, **kwargs: Any) -> bool:
        configs = (generation_config, getattr(self.model, "generation_config", None))
        settings = (kwargs.get("disable_compile"), *(getattr(each, "disable_compile", None) for each in configs))
        return next((bool(setting) for setting in settings if setting is not None), False)


class _StockLoopLookup(type):
    def __getattr__(cls, name: str) -> Any:
        """Returns the stock version of any other decoding loop, such as beam search."""

        @functools.wraps(getattr(GenerationMixin, name))  # `generate` reads the signature
        def loop(self: _FastLoopProxy, input_ids: Tensor, **kwargs: Any) -> Any:
            return self._other_mode(name, input_ids, _with_mask(self._model, input_ids, kwargs, name))

        return loop


def _with_mask(model: Any, input_ids: Tensor, kwargs: dict[str, Any], mode: str) -> dict[str, Any]:
    """Restores the all-ones mask that transformers 5.27 drops, or each graph would compile twice."""
    length = getattr(kwargs.get("generation_config"), "_mask_length", 0)
    was_dropped = length and kwargs.get("attention_mask", ...) is None and not model.config.is_encoder_decoder
    if not was_dropped or model.config._attn_implementation not in ("sdpa", "eager"):
        return kwargs
    # In these calls transformers feeds the model another number of tokens than the mask has.
    cached = max((cached_tokens(each) for each in kwargs.values() if isinstance(each, DynamicCache)), default=0)
    if cached >= length or (mode == ASSISTED_DECODING and (cached or kwargs.get("inputs_embeds") is not None)):
        return kwargs
    return kwargs | {"attention_mask": input_ids.new_ones((len(input_ids), length), dtype=torch.long)}


class _Prefilled(Proxy):
    """Lets the stock loop take over after the prompt has run."""

    def __init__(self, model: Any, outputs: Any) -> None:
        super().__init__(model)
        self._outputs = outputs

    def _prefill(self, *_: Any, **__: Any) -> Any:
        return self._outputs


class _FastLoopProxy(Proxy, metaclass=_StockLoopLookup):
    """A proxy for the model whose `_sample` is the fast loop. `generate` looks its loop up on the class.

    Passing the loop as `custom_generate` would lose the streamer and the tokenizer, and hide the mode.
    """

    def __init__(self, model: Any, optimization: Optimization, caches: CachePool) -> None:
        super().__init__(model)
        self._optimization, self._caches = optimization, caches

    @property
    def generate_with_fallback(self) -> Any:
        """Whisper calls the generic `generate` from this method."""
        return types.MethodType(type(self._model).generate_with_fallback, self)

    def _sample(self, input_ids: Tensor, **kwargs: Any) -> Any:
        model, kwargs = self._model, _with_mask(self._model, input_ids, kwargs, "_sample")
        if (request := self._attempt(lambda: self._request(input_ids, kwargs))) is None:
            return type(model)._sample(model, input_ids, **kwargs)
        if (prompt := arguments.plain_prompt(model, request)) is not None:
            if (steps := self._attempt(lambda: self._steps_for(request, prompt))) is None:
                return type(model)._sample(model, input_ids, **kwargs)
            logits = steps.run_prompt(prompt)
        else:
            is_first = not request.config.is_assistant
            outputs = model._prefill(input_ids, request.config, dict(request.model_kwargs), is_first_iteration=is_first)
            if (steps := self._attempt(functools.partial(self._steps_after, request, outputs))) is None:
                return type(model)._sample(_Prefilled(model, outputs), input_ids, **kwargs)
            logits = outputs.logits
            del outputs
        if logits.shape[1] > 1:  # so that the other tokens' logits are freed
            logits = logits[:, -1:].clone()
        result = decode(steps, logits, self._note_separate_choice)
        self._caches.release(steps.kv_cache)  # not after an error, which may be a lack of memory
        return result

    def _other_mode(self, name: str, input_ids: Tensor, kwargs: dict[str, Any]) -> Any:
        self._note("declined", f"the mode is {name.strip('_').replace('_', ' ')}")
        model, attempt = self._model, functools.partial(self._attempt, effect=_DYNAMIC)
        is_known = name in (BEAM_SEARCH, ASSISTED_DECODING) and not eligibility.has_own(model, name)
        if is_known and (request := attempt(lambda: self._request(input_ids, kwargs))) is not None:
            return OnStaticCache(model, request, self._caches, attempt).run(name, input_ids, kwargs)
        return getattr(type(model), name)(model, input_ids, **kwargs)

    def _request(self, input_ids: Tensor, kwargs: dict[str, Any]) -> Request:
        eligibility.check(self._model, request := Request.of(self._model, input_ids, **kwargs))
        return request

    def _steps_for(self, request: Request, prompt: Arguments) -> Steps:
        """Returns the steps after a `prompt` that is yet to run on their cache."""
        prompt.check_sizes(cached_tokens(request.stock_cache))
        step = arguments.step_after_prompt(prompt)
        return self._steps(request, step, prompt.mask.shape[1], tried=trials.first_token(prompt))

    def _steps_after(self, request: Request, outputs: Any) -> Steps:
        """Returns the steps after a prompt that has run on the stock cache."""
        step, stock = arguments.step_after_prefill(self._model, request, outputs), request.stock_cache
        steps = self._steps(request, step, cached_tokens(stock), tried=step)
        if not request.returns_cache:  # `generate` holds the object until it returns
            for part in (decoder_part(stock), getattr(stock, "cross_attention_cache", stock)):
                part.layers.clear()
        return steps

    def _steps(self, request: Request, step: Arguments, filled: int, tried: Arguments) -> Steps:
        assert request.max_length is not None
        slots = request.max_length + filled - request.input_ids.shape[1]
        kv_cache = self._caches.acquire(self._model, tried, request.stock_cache, slots)
        return Steps(self._model, request, kv_cache, step, filled)

    def _attempt(self, function: Callable[[], T], effect: str = _STOCK) -> T | None:
        """Returns the result of `function`, or None with a remark if it raises."""
        try:
            return function()
        except Declined as reason:
            self._note("declined", str(reason), effect)
        except torch.OutOfMemoryError:  # a dynamic cache takes its memory only as it fills
            self._note("declined", "there was no memory for a static cache", effect)
        except Exception as error:
            if self._optimization.options.strict:
                raise
            self._note("failed", summary(error), effect)
        return None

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
