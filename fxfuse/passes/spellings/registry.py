"""The canonicalisation rules for each op, in the order in which they are tried."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container
from typing import Any

from torch.fx import Node

from fxfuse.passes.edit import Builder

# A rule's last argument holds the nodes whose memory is written in place. No rule may move a read of those nodes.
Respelling = Callable[[Node, Builder, Container[Node]], Node | None]
RESPELLINGS: dict[Any, list[Respelling]] = defaultdict(list)


def respells(*ops: Any) -> Callable[[Respelling], Respelling]:
    def register(rule: Respelling) -> Respelling:
        for op in ops:
            RESPELLINGS[op].append(rule)
        return rule

    return register
