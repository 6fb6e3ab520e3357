"""One call of `generate`, as transformers hands it to its sampling loop."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers import MaxLengthCriteria

# transformers 5.17 has the first name, and 5.27 the second.
_CACHE_NAMES = ("past_key_values", "cache")


@dataclass(frozen=True)
class Request:
    input_ids: Tensor
    processors: Any
    criteria: Any
    config: Any
    synced_gpus: bool
    streamer: Any
    cache_name: str
    stock_cache: Any
    model_kwargs: dict[str, Any]  # the remaining arguments that are not None

    @classmethod
    def of(
        cls,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        tokenizer: Any = None,  # already inside the stopping criteria
        **model_kwargs: Any,
    ) -> Request:
        given = {name: value for name, value in model_kwargs.items() if value is not None}
        name = next((name for name in _CACHE_NAMES if name in given), "")
        cache = given.pop(name, None)
        settings = (logits_processor, stopping_criteria, generation_config, synced_gpus, streamer)
        return cls(input_ids, *settings, name, cache, given)

    @property
    def max_length(self) -> int | None:
        """The length at which generation must stop, or None. Subclasses of the criterion may go on, so are ignored."""
        return min((each.max_length for each in self.criteria if type(each) is MaxLengthCriteria), default=None)
