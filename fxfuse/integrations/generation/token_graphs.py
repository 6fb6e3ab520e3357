"""CUDA graphs of a whole token: the update of the inputs, the model's step, the choice and the stop check."""

from __future__ import annotations

import contextlib
import functools
import math
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from fxfuse.integrations.generation import choice
from fxfuse.integrations.generation.arguments import Arguments
from fxfuse.integrations.generation.request import Request
from fxfuse.runtime.cuda_graphs.recording import without_broadcast
from fxfuse.runtime.cuda_graphs.shortcut import RecordedStep

# Limits for each cache: its token graphs, and the bytes of their buffers. The newest graph stays, whatever its size.
MAX_GRAPHS = 64
MAX_HELD_BYTES = 128 << 20

Decline = Callable[[str | Exception], None]  # is told why a call gets no token graph, and may raise


class TokenGraph:
    """A token's work, on buffers of its own. The decode loop hands its state over with `load`."""

    def __init__(self, step: RecordedStep, inputs: Arguments, request: Request) -> None:
        self.choice = choice.Choice(request, step.example)
        self._mask = torch.empty_like(inputs.mask)
        # One launch advances them all: the positions, the number of filled slots, and the length of the sequences.
        shape = (0,) if inputs.positions is None else inputs.positions.shape
        self._counters = self._mask.new_zeros(math.prod(shape) + 2, dtype=torch.long)
        self._positions = self._counters[:-2].view(shape)
        self._filled, self._length = self._counters[-2:-1], self._counters[-1:]
        self._constants = [each.new_empty_strided(each.shape, each.stride()) for each in _constants(step, inputs)]
        self.held_bytes = self.choice.held_bytes + sum(each.nbytes for each in (self._mask, *self._constants))
        self.captured: Callable[[], None] | None = None
        self.choice(step.example.clone(), self._length)  # a trial, while an error still costs no token

    def load(self, step: RecordedStep, inputs: Arguments, filled: int, length: int) -> None:
        """Takes over after `filled` slots, where the sequences have `length`. The loop also loads the `choice`."""
        self._mask.copy_(inputs.mask)
        if inputs.positions is not None:
            self._positions.copy_(inputs.positions)
        self._filled.fill_(filled)
        self._length.fill_(length - 1)
        for buffer, constant in zip(self._constants, _constants(step, inputs), strict=True):
            without_broadcast(buffer).copy_(without_broadcast(constant))

    def unload(self, inputs: Arguments) -> Tensor:
        """Brings `inputs` up to date, and returns the flags of the finished rows."""
        inputs.mask.copy_(self._mask)
        if inputs.positions is not None:
            inputs.positions.copy_(self._positions)
        return self.choice.finished.clone()

    def run(self, step: RecordedStep, inputs: Arguments) -> None:
        self._mask.scatter_(1, self._filled.expand(len(self._mask), 1), True)
        self._counters.add_(1)
        changing = _changing(inputs)
        buffers = [*(self.choice.tokens, self._mask, self._positions)[: len(changing)], *self._constants]
        self.choice(step.run([*changing, *_constants(step, inputs)], buffers), self._length)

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

    def get(self, step: RecordedStep, inputs: Arguments, request: Request, decline: Decline) -> TokenGraph | None:
        """Returns the graph for this step and these settings, which may be new, or None if there can be none."""
        reason = next(choice.obstacles(request), None)
        if inputs.positions is not None and inputs.positions.dtype != torch.long:
            reason = "position_ids is not int64"
        if reason:
            decline(reason)
        if reason or self._broken:
            return None
        key = (step.key, choice.signature(request))
        if key not in self._graphs:
            self._graphs[key] = None
            with self._falling_back(decline):
                self._graphs[key] = TokenGraph(step, inputs, request)
            self._evict()
        self._graphs.move_to_end(key)
        return self._graphs[key]

    def start(self, graph: TokenGraph, step: RecordedStep, inputs: Arguments, decline: Decline) -> bool:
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


def _changing(inputs: Arguments) -> list[Tensor]:
    return [each for each in (inputs.tokens, inputs.mask, inputs.positions) if each is not None]


def _constants(step: RecordedStep, inputs: Arguments) -> list[Tensor]:
    """Returns the inputs that stay the same during a call but not between calls, such as an encoder's mask."""
    return [each for each in step.unpinned if id(each) not in map(id, _changing(inputs))]
