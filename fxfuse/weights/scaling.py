"""The amax histories of delayed scaling, and their saved form."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fxfuse.ir.recipe import FP8Recipe

STATE_VERSION = 1
Shapes = Mapping[str, Sequence[int]]  # of a model's parameters, by name


class Histories:
    """Holds, for each weight by name, the recent amaxes of its linear's input, weight and gradient, the latest first.

    They are rows of one table, so that a step reads and writes them all in a few launches. A 0 marks an empty entry.
    """

    def __init__(self, recipe: FP8Recipe) -> None:
        self.recipe = recipe
        self._rows: dict[str, int] = {}
        self._table = torch.zeros(0, 3, recipe.amax_history_len, dtype=torch.float32, device="cpu")
        self._indices: dict[tuple[object, ...], Tensor] = {}
        self.is_unchecked = False  # true from loading a state that lists no matrices until the next step

    def amaxes(self, names: Sequence[str], device: torch.device, *, records: bool) -> Tensor:
        """Returns the amaxes to scale by, as [names, 3]. With `records`, their gradient is recorded as new amaxes."""
        with torch.inference_mode(False):
            index = self._index(names, device)
            history = self._table[index]
            known = history.amax(-1) if self.recipe.amax_compute_algo == "max" else history[..., 0].clone()
        if records:
            known.requires_grad_().register_hook(lambda seen: self._record(names, seen))
        return known

    def state(self) -> dict[str, Tensor]:
        return {name: self._table[row].to("cpu", copy=True) for name, row in self._rows.items()}

    def load(self, histories: Mapping[str, Tensor], *, is_checked: bool) -> None:
        with torch.inference_mode(False):
            self._table = torch.cat(
                [self._table[:0].cpu(), *(h.detach().float().cpu()[None] for h in histories.values())]
            )
        self._rows, self._indices = {name: row for row, name in enumerate(histories)}, {}
        self.is_unchecked = bool(histories) and not is_checked

    def _index(self, names: Sequence[str], device: torch.device) -> Tensor:
        self._table = self._table.to(device)
        if (key := (device, *names)) not in self._indices:
            if self.is_unchecked and (absent := [name for name in names if name not in self._rows]):
                warnings.warn(
                    f"the loaded scaling state has no history for {absent[0]!r}, which starts from its own amax; "
                    "the state may be of another model, such as one with fewer layers",
                    stacklevel=1,
                )
            rows = [self._rows.setdefault(name, len(self._rows)) for name in names]
            fresh = self._table.new_zeros(len(self._rows) - len(self._table), *self._table.shape[1:])
            self._table, self._indices[key] = torch.cat([self._table, fresh]), torch.tensor(rows, device=device)
        return self._indices[key]

    def _record(self, names: Sequence[str], seen: Tensor | None) -> None:
        """Adds one step's amaxes to the histories, unless one overflowed, which makes the others suspect too."""
        if seen is not None:
            index, self.is_unchecked = self._index(names, seen.device), False
            old, counts = self._table[index], (seen > 0) & seen.isfinite().all()
            self._table[index] = torch.where(counts[..., None], torch.cat([seen[..., None], old[..., :-1]], -1), old)


def as_state(histories: Histories, shapes: Shapes) -> dict[str, Any]:
    """Returns the state to save. It lists all `matrices` to identify the model, as unused linears have no history."""
    state = {"version": STATE_VERSION, "amax_history": histories.state()}
    return state if histories.is_unchecked else state | {"matrices": _matrices(shapes)}


def load_state(histories: Histories, state: Any, shapes: Shapes) -> None:
    histories.load(_checked(state, histories.recipe, shapes), is_checked="matrices" in state)


def _matrices(shapes: Shapes) -> dict[str, list[int]]:
    return {name: list(shape) for name, shape in shapes.items() if len(shape) == 2}


def _checked(state: Any, recipe: FP8Recipe, shapes: Shapes) -> Mapping[str, Tensor]:
    if not isinstance(state, Mapping) or "version" not in state:
        raise ValueError(
            "expected what fxfuse.scaling_state returned: a mapping with a 'version' and an 'amax_history'"
        )
    if state["version"] != STATE_VERSION:
        raise ValueError(f"the scaling state has version {state['version']!r}, and this release reads {STATE_VERSION}")
    if not isinstance(histories := state.get("amax_history"), Mapping):
        raise ValueError("the scaling state has no 'amax_history'")
    own = _matrices(shapes)
    if not isinstance(saved := state.get("matrices", own), Mapping):
        raise ValueError("the 'matrices' of the scaling state are not a mapping from names to shapes")
    for name in [*own, *saved]:
        if (here := own.get(name, "absent")) != (there := saved.get(name, "absent")):
            raise ValueError(f"the scaling state is of another model: {name!r} is {there} in that one and {here} here")
    for name, history in histories.items():
        if name not in shapes:
            raise ValueError(f"the scaling state is of another model: this one has no parameter {name!r}")
        if not isinstance(history, Tensor) or history.shape != (3, recipe.amax_history_len):
            found = list(history.shape) if isinstance(history, Tensor) else type(history).__name__
            raise ValueError(f"the history of {name!r} is {found}, but amax_history_len is {recipe.amax_history_len}")
        if not (history.isfinite() & (history >= 0)).all():
            raise ValueError(f"the history of {name!r} holds a number that is negative or not finite")
    return histories
