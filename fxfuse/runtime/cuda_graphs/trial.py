"""Runs a graph more than once on one call's inputs, to compare the results, and undoes its writes in between."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fxfuse.private import storage_of
from fxfuse.runtime.cuda_graphs.plan import Plan
from fxfuse.runtime.cuda_graphs.recording import without_broadcast

MAX_RESTORED_BYTES = 256 << 20  # a comparison holds three copies of these


class TooLargeError(Exception):
    """The graph writes too much for a copy of it to be kept."""


class Trial:
    def __init__(self, plan: Plan, args: Sequence[Any]) -> None:
        self._state = [without_broadcast(args[place].detach()) for place in plan.restored or ()]
        if plan.restored is None or sum(tensor.nbytes for tensor in self._state) > MAX_RESTORED_BYTES:
            raise TooLargeError("the graph writes too much for a copy of it to be kept")
        self._before = [tensor.clone() for tensor in self._state]
        self._given = {storage_of(args[place]) for place in plan.pinned}

    def restore(self) -> None:
        for tensor, old in zip(self._state, self._before, strict=True):
            tensor.copy_(old)

    def outcome(self, results: Sequence[Any]) -> list[Tensor]:
        """Returns copies of what a run has returned and written, as bytes, in which a NaN equals itself."""
        made = [each for each in results if isinstance(each, Tensor) and storage_of(each) not in self._given]
        flat = (each.new_empty(each.numel()).copy_(each.detach().flatten()) for each in (*made, *self._state))
        return [each.view(torch.uint8) for each in flat]
