"""Hides the ops inside a `vmap` from the passes, because their tensors have an axis that the graph does not show."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from torch.fx import GraphModule, Node

from fxfuse.patterns.effects import written_by
from fxfuse.private.tracing import inside_vmap


def _hidden(*args: Any, **kwargs: Any) -> None:
    """Stands in for a hidden op. The passes treat it as a call with unknown effects."""


def writes_inside_vmap(gm: GraphModule) -> bool:
    return any(map(written_by, inside_vmap(gm.graph)))


@contextlib.contextmanager
def vmaps_hidden(gm: GraphModule) -> Iterator[None]:
    targets: dict[Node, Any] = {node: node.target for node in inside_vmap(gm.graph)}
    for node in targets:
        node.target, node.meta["val"] = _hidden, None
    yield
    for node, target in targets.items():
        node.target = target
    if targets:
        gm.recompile()
