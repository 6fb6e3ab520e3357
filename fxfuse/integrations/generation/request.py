"""One call of `generate`, as transformers hands it to its decoding loop."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers import EncoderDecoderCache, MaxLengthCriteria, PrefixConstrainedLogitsProcessor

from fxfuse.integrations.parts import is_ours, is_stock

# transformers 5.17 has the first name, and 5.27 the second.
_CACHE_NAMES = ("past_key_values", "cache")


class Declined(Exception):
    """Says why a static cache would not give the stock loop's results."""


@dataclass(frozen=True)
class Names:
    """The arguments of `forward` that change from one step to the next."""

    tokens: str
    mask: str
    positions: str
    cache: str


@dataclass(frozen=True)
class Request:
    input_ids: Tensor
    processors: Any
    criteria: Any
    config: Any
    synced_gpus: bool
    streamer: Any
    names: Names
    model_kwargs: dict[str, Any]

    @classmethod
    def of(
        cls,
        model: Any,
        input_ids: Tensor,
        /,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        tokenizer: Any = None,  # already inside the stopping criteria
        **model_kwargs: Any,
    ) -> Request:
        prefix = "decoder_" if model.config.is_encoder_decoder else ""
        cache = next((name for name in _CACHE_NAMES if model_kwargs.get(name) is not None), "")
        names = Names(f"{prefix}input_ids", f"{prefix}attention_mask", f"{prefix}position_ids", cache)
        settings = (logits_processor, stopping_criteria, generation_config, synced_gpus, streamer)
        return cls(input_ids, *settings, names, model_kwargs)

    @property
    def stock_cache(self) -> Any:
        """The cache that transformers' loop would fill, or None."""
        return self.model_kwargs.get(self.names.cache)

    @property
    def has_callers_cache(self) -> bool:
        return bool(getattr(self.stock_cache, "_is_user_defined", False))

    @property
    def returns_cache(self) -> bool:
        return self.has_callers_cache or bool(self.config.return_dict_in_generate)

    def wants(self, output: str) -> bool:
        """Returns whether the call asks for an output such as `output_scores`."""
        return bool(self.config.return_dict_in_generate and getattr(self.config, output))

    @property
    def max_length(self) -> int | None:
        """The length at which generation must stop, or None. Subclasses of the criterion may go on, so are ignored."""
        return min((each.max_length for each in self.criteria if type(each) is MaxLengthCriteria), default=None)

    @property
    def has_callers_rules(self) -> bool:
        """Whether a processor or a criterion runs the caller's code."""
        return any(
            not (is_stock(each) or is_ours(each)) or isinstance(each, PrefixConstrainedLogitsProcessor)
            for each in (*self.processors, *self.criteria)
        )


def cached_tokens(cache: Any) -> int:
    return int(cache.get_seq_length())  # in transformers 5.17, `crop` can leave a sliding layer's length a tensor


def decoder_part(cache: Any) -> Any:
    """Returns the part of a cache that holds the decoder's own keys and values."""
    return cache.self_attention_cache if type(cache) is EncoderDecoderCache else cache
