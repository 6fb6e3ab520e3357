"""CUDA graphs of a whole token: the update of the inputs, the model's step, the choice and the stop check."""

from __future__ import annotations

import contextlib
import functools
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from fxfuse.integrations.generation import choice
from fxfuse.integrations.generation.request import Request
from fxfuse.runtime.cuda_graphs.shortcut import SettledStep

# Limits for each cache: its token graphs, and the bytes of their buffers. The newest graph stays, whatever its size.
MAX_GRAPHS = 64
MAX_HELD_BYTES = 128 << 20

Decline = Callable[[str | Exception], None]  # is told why a call gets no token graph, and may raise


class TokenGraph:
    """A token's work, on buffers of its own. The decode loop hands its state over with `load`."""

    def __init__(self, step: SettledStep, inputs: dict[str, Any], request: Request) -> None:
        self.choice = choice.Choice(request, step.example)
        self._mask = torch.empty_like(inputs["attention_mask"])
        # One launch advances them all: each row's position, and the number of filled slots.
        self._counters = self._mask.new_zeros((len(self._mask) + 1, 1), dtype=torch.long)
        self._positions, self._filled = self._counters[:-1], self._counters[-1]
        self.held_bytes = self.choice.held_bytes + self._mask.nbytes
        self.captured: Callable[[], None] | None = None
        self.choice(step.example.clone(), self._filled)  # a trial, while an error still costs no token

    def load(self, inputs: dict[str, Any], request: Request, sequences: Tensor, finished: Tensor) -> None:
        self.choice.load(request, sequences, finished)
        self._mask.copy_(inputs["attention_mask"])
        self._positions.copy_(inputs["position_ids"])
        self._filled.fill_(sequences.shape[1] - 1)

    def unload(self, inputs: dict[str, Any]) -> Tensor:
        """Brings `inputs` up to date, and returns the flags of the finished rows."""
        inputs["attention_mask"].copy_(self._mask)
        inputs["position_ids"].copy_(self._positions)
        return self.choice.finished.clone()

    def run(self, step: SettledStep, inputs: dict[str, Any]) -> None:
        self._mask.scatter_(1, self._filled.expand(len(self._mask), 1), True)
        self._counters.add_(1)
        self.choice(step.run(_changing(inputs), (self.choice.tokens, self._mask, self._positions)), self._filled)

    def replay(self) -> None:
        assert self.captured is not None
        self.choice.draw()
        self.captured()


class TokenGraphs:
    """The token graphs of one cache. They hold its address and those of the weights, but keep neither alive."""

    def __init__(self) -> None:
        # A key has None if there was no memory for its graph.
        self._graphs: OrderedDict[Any, TokenGraph | None] = OrderedDict()
        self._broken = False

    def get(self, step: SettledStep, inputs: dict[str, Any], request: Request, decline: Decline) -> TokenGraph | None:
        """Returns the graph for this step and these settings, which may be new, or None if there can be none."""
        if reason := next(choice.obstacles(request), None):
            decline(reason)
        if reason or self._broken:
            return None
        key = (*step.key(_changing(inputs)), choice.signature(request))
        if key not in self._graphs:
            self._graphs[key] = None
            with self._falling_back(decline):
                self._graphs[key] = TokenGraph(step, inputs, request)
            self._evict()
        self._graphs.move_to_end(key)
        return self._graphs[key]

    def start(self, graph: TokenGraph, step: SettledStep, inputs: dict[str, Any], decline: Decline) -> bool:
        """Queues a token on the graph that `get` has just returned, and returns whether more can be replayed."""
        if graph.captured is not None:
            graph.replay()
            return True
        graph.choice.draw()
        graph.run(step, inputs)
        with self._falling_back(decline):
            graph.captured = step.capture(functools.partial(graph.run, step, inputs))
        return graph.captured is not None

    @contextlib.contextmanager
    def _falling_back(self, decline: Decline) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._graphs[next(reversed(self._graphs))] = None
            self._broken = not isinstance(error, torch.OutOfMemoryError)
            decline(error)

    def _evict(self) -> None:
        graphs = self._graphs
        for key in [key for key in graphs if key[0]() is None]:  # its step's recording has gone
            del graphs[key]
        while len(graphs) > 1 and (
            len(graphs) > MAX_GRAPHS or sum(graph.held_bytes for graph in graphs.values() if graph) > MAX_HELD_BYTES
        ):
            graphs.popitem(last=False)


def _changing(inputs: dict[str, Any]) -> list[Tensor]:
    return [inputs[name] for name in ("input_ids", "attention_mask", "position_ids")]
