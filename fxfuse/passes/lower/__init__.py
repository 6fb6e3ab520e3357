"""Lowers a fusion group to a kernel spec, with the tensors that the kernel takes and the nodes that it replaces."""

from __future__ import annotations

from collections.abc import Mapping

from torch.fx import Node

from fxfuse.passes.group import Group
from fxfuse.passes.lower.attention import lower_attention
from fxfuse.passes.lower.convolution import lower_convolution
from fxfuse.passes.lower.experts import lower_experts
from fxfuse.passes.lower.heads import lower_heads
from fxfuse.passes.lower.indexer import lower_indexer
from fxfuse.passes.lower.loss import lower_loss
from fxfuse.passes.lower.reader import Lowered
from fxfuse.passes.lower.router import lower_router
from fxfuse.passes.lower.rows import lower_matmul, lower_row
from fxfuse.passes.summarise import Summary
from fxfuse.patterns.attention import Attention
from fxfuse.patterns.convolution import Convolution
from fxfuse.patterns.experts import Routed
from fxfuse.patterns.indexer import Indexer
from fxfuse.patterns.projections import Linear
from fxfuse.patterns.rotary import Heads
from fxfuse.patterns.router import Router

__all__ = ["Lowered", "lower"]


def lower(group: Group, position: Mapping[Node, int], summary: Summary | None) -> Lowered:
    """Lowers `group` to a spec of the matching kind. For an attention, `summary` describes its mask."""
    part = group.parts[0]
    match = part.matches[0]
    if part.loss:
        return lower_loss(part.loss, group, position)
    if isinstance(match, Attention):
        return lower_attention(match, part, summary)
    if isinstance(match, Routed):
        return lower_experts(group, position)
    if isinstance(match, Router):
        return lower_router(match)
    if isinstance(match, Indexer):
        return lower_indexer(match)
    if isinstance(match, Convolution):
        return lower_convolution(match, part)
    if isinstance(match, Heads):
        return lower_heads(match)
    return lower_matmul(group, position) if isinstance(match, Linear) else lower_row(part, position)
