"""Keeps the ranks on the same tokens in `generate`, although their logits may differ in the last bits.

Every decoding loop calls the logits processors and the stopping criteria once in a step. The collectives are in those,
so the ranks stay in step even if one runs the fast loop and another the stock loop.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import MaxTimeCriteria, StoppingCriteriaList

from fxfuse.runtime.cuda_graphs.collective import Ballot
from fxfuse.runtime.tuning.progress import compile_time
from fxfuse.sharding.coordination import broadcast, can_be_captured, gather_tensors, sync_rng
from fxfuse.sharding.state import Ranks


def logits_processors(stock: Callable[..., Any], model: Any, ranks: Ranks, *args: Any, **kwargs: Any) -> Any:
    processors, config = stock(model, *args, **kwargs), args[0] if args else kwargs["generation_config"]
    return type(processors)([*processors, FirstRankScores(ranks, bool(config.do_sample))])


def stopping_criteria(stock: Callable[..., Any], model: Any, ranks: Ranks, *args: Any, **kwargs: Any) -> Any:
    return AnyRankStops(stock(model, *args, **kwargs), ranks)


@dataclass
class FirstRankScores:
    """The last logits processor. It gives all ranks rank 0's scores and, when sampling, its random state."""

    ranks: Ranks
    samples: bool

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if self.samples:
            sync_rng(self.ranks)
        return broadcast(scores, self.ranks)


class AnyRankStops(StoppingCriteriaList):
    """Stops a sequence on all ranks when a criterion stops it on any.

    While one rank compiles, the others wait for it. So `max_time` leaves out the longest compile time of any rank. The
    same collective carries the `ballot` on replaying the next step, in which a rank on another loop votes against.
    """

    def __init__(self, criteria: Any, ranks: Ranks) -> None:
        super().__init__(each for each in criteria if type(each) is not MaxTimeCriteria)
        ends = [each.initial_timestamp + each.max_time for each in criteria if type(each) is MaxTimeCriteria]
        self._ranks, self._deadline, self._waited_before = ranks, min(ends, default=math.inf), compile_time.seconds
        self.ballot = Ballot(ranks.group) if can_be_captured(ranks) else None

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Tensor:
        flags = super().__call__(input_ids, scores, **kwargs) & 1  # the stock loop reads the lowest bit of an integer
        vote = -self.ballot.own if self.ballot else 0
        numbers = [time.time() - self._deadline, compile_time.seconds - self._waited_before, vote]
        own = torch.cat([flags.flatten().float(), torch.tensor(numbers, dtype=torch.float32, device=flags.device)])
        stops, overrun, waited, votes = gather_tensors(own, self._ranks).amax(0).split([flags.numel(), 1, 1, 1])
        if self.ballot:
            self.ballot.least = -votes
        return (stops.bool() | (overrun > waited)).view(flags.shape)
