"""Runs the decode steps on a static cache. Their inputs keep their shapes, so one CUDA graph serves them all."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fxfuse.integrations.generation import choice
from fxfuse.integrations.generation.arguments import Arguments, known_positions
from fxfuse.integrations.generation.caches import ReusableCache
from fxfuse.integrations.generation.request import Request
from fxfuse.integrations.generation.states import has_states
from fxfuse.integrations.generation.token_graphs import Decline, TokenGraph
from fxfuse.integrations.parts import is_stock
from fxfuse.runtime.cuda_graphs.collective import Ballot, CollectiveStep, Readiness
from fxfuse.runtime.cuda_graphs.shortcut import GuardlessStep, RecordedStep


class Steps:
    """`step` has the arguments of the first step, which follows a prompt that fills `filled` slots of the cache.

    The other sizes here are lengths of the returned sequences, which may leave out a prompt's embeddings.
    """

    def __init__(self, model: Any, request: Request, kv_cache: ReusableCache, step: Arguments, filled: int) -> None:
        assert request.max_length is not None
        self.model, self.request, self.kv_cache, self.limit = model, request, kv_cache, request.max_length
        self.filled, self._left_out = filled, filled - request.input_ids.shape[1]
        kv_cache.start(len(step.tokens), filled, self.limit + self._left_out)
        self.inputs = step.on_static_cache(kv_cache.load(request.stock_cache), kv_cache.length, filled)
        if self.inputs.positions is not None:
            self.inputs.positions.sub_(1)  # each step first advances them

        table = known_positions(model, step)
        self.positions = self.limit if table is None else table - self._left_out
        self._returns_states = request.returns_cache and has_states(request.stock_cache)
        # The caller's code might change the model between steps, which only Dynamo's guards would notice.
        self._runs_user_code = request.has_callers_rules or not (request.streamer is None or is_stock(request.streamer))
        self._ballot: Ballot | None = getattr(request.criteria, "ballot", None)  # of a sharded model
        self._step, self._may_use_graph = self._new_step(), True

    def run_prompt(self, prompt: Arguments) -> Tensor:
        inputs = prompt.on_static_cache(self.inputs.cache, self.kv_cache.length, self.filled)
        return self.model(**inputs.values).logits

    def advance(self, tokens: Tensor) -> Tensor:
        """Runs one decode step on `tokens`, of shape [batch, 1], and returns the logits."""
        if self.filled == self.kv_cache.length:
            del self._step  # first, because it holds the old cache's memory
            self.kv_cache.grow(self.filled, self.limit + self._left_out)
            self.inputs = self.inputs.replace(mask=F.pad(self.inputs.mask, (0, self.kv_cache.length - self.filled)))
            self._step = self._new_step()
        self.inputs.tokens.copy_(tokens)
        if self.inputs.positions is not None:
            self.inputs.positions.add_(1)
        self.inputs.mask.select(1, self.filled).fill_(True)
        self.filled += 1
        logits = self._step()
        if self._ballot and self.filled == self.kv_cache.length:  # the next step has another cache
            self._ballot.own = Readiness.NONE
        return logits

    def is_harmless(self, length: int) -> bool:
        """Returns whether a step after sequences of `length` may prove needless.

        It must not index beyond a position table. Its keys are left out of a returned cache, but a state would keep it.
        """
        return length <= self.positions and not self._returns_states

    def store(self, length: int) -> None:
        """Fills the stock cache as its loop would for sequences of `length`, without the slot of a needless step."""
        self.kv_cache.store(self.request.stock_cache, length - 1 + self._left_out)

    @property
    def length(self) -> int:
        """The length of the sequences with the token that follows the last step."""
        return self.filled - self._left_out + 1

    @property
    def recorded(self) -> RecordedStep | None:
        return self._step.recorded if isinstance(self._step, GuardlessStep) else None

    @property
    def graph_end(self) -> int:
        """The length that a token graph can reach. It neither grows the cache nor warns that the positions run out."""
        positions = self.positions if self.length <= self.positions else self.limit
        special = (length for length in choice.special_lengths(self.request) if length >= self.length)
        return min(self.kv_cache.length + 1 - self._left_out, positions, *special)

    def token_graph(self, decline: Decline) -> TokenGraph | None:
        """Returns a graph that can take over from here, which runs each step and chooses its token, or None."""
        if not self._may_use_graph or self.recorded is None or self.length >= self.graph_end:
            return None
        graph = self.kv_cache.token_graphs.get(self.recorded, self.inputs, self.request, decline)
        self._may_use_graph = graph is not None
        return graph

    def _new_step(self) -> Callable[[], Tensor]:
        model, inputs = self.model, self.inputs.values  # not `self`: a cycle would keep the tensors until a collection

        def step() -> Tensor:
            return model(**inputs).logits

        if self._runs_user_code:
            return step
        return CollectiveStep(step, self._ballot) if self._ballot else GuardlessStep(step)
