"""Detects changes to a model's hooks, at a fraction of the cost of Dynamo's guards for them."""

from __future__ import annotations

import weakref
from typing import Any

import torch

from fxfuse.private import child_table, frames


class HookSnapshot:
    """Records which of a model's hook tables are filled (`places`), and checks cheaply that this still holds.

    Dynamo still guards the hooks that exist. The model's own hooks run outside `forward`, so they do not count.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        named = list(model.named_modules(remove_duplicate=False))
        # A submodule that is swapped in may bring hooks along, so each module's table of children is checked too.
        self._tree = tree = [table for _, module in named if (table := child_table(module))]
        self._versions = list(map(frames.version_of, tree))
        # The tables are dropped when a submodule is freed, or they would keep its children's weights alive.
        self._releases = [weakref.ref(module, lambda _: tree.clear()) for _, module in named]

        owners = {"": frames.global_hook_tables()} | {path: frames.hook_tables(module) for path, module in named[1:]}
        tables = {(path, kind): table for path, own in owners.items() for kind, table in own.items()}
        self.places = frozenset(place for place, table in tables.items() if table)
        empty = {place: table for place, table in tables.items() if place not in self.places}
        self.empty: list[dict[Any, Any]] = list(empty.values())
        self._empty_without_gradients = [table for (_, kind), table in empty.items() if "forward" in kind]
        self._filled = [tables[place] for place in self.places]

        paths = {path for path, _ in self.places}
        ancestors = {".".join(path.split(".")[:depth]) for path in paths for depth in range(path.count(".") + 2)}
        # The ids of the modules during whose call a hook runs.
        self.affected = frozenset(id(module) for path, module in named if "" in paths or path in ancestors)

    def are_unchanged(self) -> bool:
        empty = self.empty if torch.is_grad_enabled() else self._empty_without_gradients
        return not any(empty) and all(self._filled) and list(map(frames.version_of, self._tree)) == self._versions
