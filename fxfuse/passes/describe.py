"""Writes the text of the remarks that report what was fused."""

from __future__ import annotations

from collections.abc import Mapping

from torch.fx import Node

from fxfuse.passes.group import Group, Part
from fxfuse.passes.logits import describe_loss
from fxfuse.passes.recognise import Match
from fxfuse.patterns.attention import Attention
from fxfuse.patterns.cache import CacheWrite
from fxfuse.patterns.convolution import Convolution
from fxfuse.patterns.experts import Routed
from fxfuse.patterns.indexer import Indexer
from fxfuse.patterns.loss import CrossEntropy
from fxfuse.patterns.mask import Mask
from fxfuse.patterns.mlp import is_activation
from fxfuse.patterns.nodes import agree, aten, is_op, shape
from fxfuse.patterns.norm import Norm
from fxfuse.patterns.origin import module_of, source_of
from fxfuse.patterns.pointwise import operands_of
from fxfuse.patterns.projections import Linear
from fxfuse.patterns.rotary import Heads
from fxfuse.patterns.router import Router
from fxfuse.reports.remarks import Kind, Remark


def remark(kind: Kind, rule: str, node: Node, reason: str, paths: Mapping[int, str]) -> Remark:
    return Remark(kind, rule, module_of(node, paths), source_of(node), reason)


def describe(group: Group, part: Part, match: Match, mask: Mask | None) -> str:
    if isinstance(match, Attention):
        return _attention(match, mask) + " + gate or activation" * bool(part.epilogue)
    if isinstance(match, Router):
        return _router(match)
    if isinstance(match, CrossEntropy):
        return describe_loss(match, part)
    if isinstance(match, Indexer):
        return f"weighted sum over {shape(match.q)[2]} heads"
    host = group.parts[0].matches[0]
    hosts = {Attention: "the attention", Heads: "the rotary embedding", Linear: "the projection", Routed: "the experts"}
    inside = "" if isinstance(match, type(host)) else f", inside {hosts[type(host)]}"
    if isinstance(match, Heads) and match.join:
        return "join of streams" + " + rotary embedding" * match.rotates
    if isinstance(host, Heads) and host.join:
        inside = ", inside the join of streams"
    if isinstance(match, CacheWrite | Heads):
        return ("key and value write" if isinstance(match, CacheWrite) else "rotary embedding") + inside
    is_own = isinstance(part.matches[0], type(match))
    joined = part.nodes.difference(*(each.nodes for each in part.matches)) if is_own else set()
    steps = {
        "bias": isinstance(match, Linear | Convolution) and match.bias is not None,
        "adapter": isinstance(match, Linear) and bool(match.adapters),
        "weighted sum": isinstance(match, Routed) and match.gates is not None,
        "activation": any(is_activation(node) for node in joined),
        "residual add": any(_is_residual_add(node, part) for node in joined),
    }
    if isinstance(match, Norm):
        name = "LayerNorm" if match.centred else "RMSNorm"
    elif isinstance(match, Convolution):
        name = f"convolution of {len(match.offsets)} taps"
    else:
        assert isinstance(match, Linear), f"describe() has no text for a {type(match).__name__}"
        count = sum(len(each.matches) - bool(each.loss) for each in group.parts)
        noun = "routed linear" if isinstance(match, Routed) else "linear"
        name = noun if count == 1 else f"{count} {noun}s in one launch"
        inside += f", in {match.root.meta['precision']}" if "precision" in match.root.meta else ""
        inside += f", on {codes.quantisation.bits}-bit weights" if (codes := match.quantised) else ""
    return " + ".join([name, *(step for step, present in steps.items() if present)]) + inside


def _router(match: Router) -> str:
    ops = [op for op in match.values.values() if op is not None]
    width, count = [op.sizes for op in ops if op.name == "top"][-1]
    traits = {"softmax": "softmax", "group_scores": "groups", "total": "renormalised"}
    return ", ".join([f"top {count} of {width}", *dict.fromkeys(traits[op.name] for op in ops if op.name in traits)])


def _is_residual_add(node: Node, part: Part) -> bool:
    sides = operands_of(node)
    whole = len(sides) == 2 and all(shape(side) == shape(part.root) for side in sides)
    return is_op(node, aten.add) and whole and not part.nodes.issuperset(sides)


def _attention(match: Attention, mask: Mask | None) -> str:
    before_softmax = (node for node in match.inner - {match.product} if match.scores and node <= match.scores)
    masked = match.mask is not None or any(len(operands_of(node)) > 1 for node in before_softmax)
    traits = {
        "causal": match.causal or (mask is not None and mask.is_causal),
        "mask or bias": masked and mask is None,
        "mask as a predicate": mask is not None and bool(mask.bounds or mask.documents) and not mask.is_causal,
        "packed sequences": mask is not None and bool(mask.documents),
        "summarised mask": mask is not None and not (mask.bounds or mask.documents or mask.hides_nothing),
        "grouped heads": not agree(match.k.heads, match.q.heads),
    }
    name = "SDPA" if match.product is None else "written-out attention"
    return ", ".join([name, *(trait for trait, present in traits.items() if present)])
