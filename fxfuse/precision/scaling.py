"""The amax histories of delayed scaling, and their saved form."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fxfuse.recipe import FP8Recipe

STATE_VERSION = 1


class Histories:
    """For each weight, by name: the amaxes of its linear's input, weight and gradient, the latest first.

    They are rows of one table, so that a step reads and writes them all in a few launches. A 0 is no entry.
    """

    def __init__(self, recipe: FP8Recipe) -> None:
        self.recipe = recipe
        self._rows: dict[str, int] = {}
        self._table = torch.zeros(0, 3, recipe.amax_history_len, dtype=torch.float32, device="cpu")
        self._indices: dict[tuple[object, ...], Tensor] = {}

    def amaxes(self, names: Sequence[str], device: torch.device, *, records: bool) -> Tensor:
        """As [names, 3]. If it `records`, its gradient is the step's own amaxes, which then join the histories."""
        with torch.inference_mode(False):
            index = self._index(names, device)
            history = self._table[index]
            known = history.amax(-1) if self.recipe.amax_compute_algo == "max" else history[..., 0].clone()
        if records:
            known.requires_grad_().register_hook(lambda seen: self._record(names, seen))
        return known

    def state(self) -> dict[str, Tensor]:
        return {name: self._table[row].to("cpu", copy=True) for name, row in self._rows.items()}

    def load(self, histories: Mapping[str, Tensor]) -> None:
        with torch.inference_mode(False):
            self._table = torch.cat(
                [self._table[:0].cpu(), *(h.detach().float().cpu()[None] for h in histories.values())]
            )
        self._rows, self._indices = {name: row for row, name in enumerate(histories)}, {}

    def _index(self, names: Sequence[str], device: torch.device) -> Tensor:
        self._table = self._table.to(device)
        if (key := (device, *names)) not in self._indices:
            rows = [self._rows.setdefault(name, len(self._rows)) for name in names]
            fresh = self._table.new_zeros(len(self._rows) - len(self._table), *self._table.shape[1:])
            self._table, self._indices[key] = torch.cat([self._table, fresh]), torch.tensor(rows, device=device)
        return self._indices[key]

    def _record(self, names: Sequence[str], seen: Tensor | None) -> None:
        """A step in which anything overflowed leaves no trace, since its finite amaxes are suspect too."""
        if seen is not None:
            index = self._index(names, seen.device)
            old, counts = self._table[index], (seen > 0) & seen.isfinite().all()
            self._table[index] = torch.where(counts[..., None], torch.cat([seen[..., None], old[..., :-1]], -1), old)


def as_state(histories: Histories) -> dict[str, Any]:
    return {"version": STATE_VERSION, "amax_history": histories.state()}


def from_state(state: Any, recipe: FP8Recipe, names: Collection[str]) -> Mapping[str, Tensor]:
    """Checks a saved state against the recipe and the `names` of the model's parameters."""
    if not isinstance(state, Mapping) or "version" not in state:
        raise ValueError(
            "expected what fxfuse.scaling_state returned: a mapping with a 'version' and an 'amax_history'"
        )
    if state["version"] != STATE_VERSION:
        raise ValueError(f"the scaling state has version {state['version']!r}, and this release reads {STATE_VERSION}")
    if not isinstance(histories := state.get("amax_history"), Mapping):
        raise ValueError("the scaling state has no 'amax_history'")
    for name, history in histories.items():
        if name not in names:
            raise ValueError(f"the scaling state is of another model: this one has no parameter {name!r}")
        if not isinstance(history, Tensor) or history.shape != (3, recipe.amax_history_len):
            found = list(history.shape) if isinstance(history, Tensor) else type(history).__name__
            raise ValueError(f"the history of {name!r} is {found}, but amax_history_len is {recipe.amax_history_len}")
        if not (history.isfinite() & (history >= 0)).all():
            raise ValueError(f"the history of {name!r} holds a number that is negative or not finite")
    return histories
