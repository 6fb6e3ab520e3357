"""Makes the sharding plan for a model. Nothing here changes the model or talks to another rank."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.nn import Module

from fxfuse.patterns.nodes import dtype, first_input
from fxfuse.reports.remarks import Remark
from fxfuse.reports.text import counted, unnumbered
from fxfuse.runtime.garbage_collector import collection_paused
from fxfuse.sharding.blocks import Ending, find_blocks
from fxfuse.sharding.constants import fit_constants
from fxfuse.sharding.dry_run import DryRun
from fxfuse.sharding.flow import Flow, Obstacle, is_shared, runs_of
from fxfuse.sharding.plan import Block, Plan, Projection, Split, joined
from fxfuse.sharding.rules import shape
from fxfuse.sharding.siblings import join_parallel_blocks, share_inputs
from fxfuse.sharding.trace import Trace, trace

_UNRECOGNISED = "it is not a part of an attention or an MLP that is recognised, from its first linear to its last"


@collection_paused()
def make_plan(model: Module, ranks: int, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Plan:
    """Raises ValueError if the model cannot be traced, or its heads do not divide among the ranks."""
    traced = trace(model, args, kwargs)
    found = find_blocks(traced)
    linears = {joined(call.path, call.form.weight): call.path for call in traced.calls if call.form}
    endings = {linears[name]: ending for name, ending in found.endings.items() if name in linears}
    _check_heads(traced, endings, ranks)

    flow = Flow(traced, ranks, endings if ranks > 1 else (), found.caches)
    for path in endings:
        if isinstance(model.get_submodule(path.rpartition(".")[0]), torch.nn.TransformerEncoderLayer):
            flow.refused[path] = Obstacle("torch's encoder layer may read the weights without calling the linears", "")
    plan = None
    while plan is None:
        flow.settle()
        plan = fit_constants(DryRun(flow), _draft(flow)) if flow.rows else Plan(ranks)
    join_parallel_blocks(flow, plan)
    share_inputs(flow, plan)

    plan.blocks = list(_blocks(flow, plan, endings))
    inner = [call.path for call in traced.calls if call.outputs and all(map(flow.held.get, call.outputs))]
    plan.inner, plan.branches_on_values = sorted({*plan.projections, *inner}), not traced.is_fake
    plan.cache_bytes = _cache_bytes(traced, plan, endings) if found.caches else (0, 0)
    if ranks > 1:
        strays = [name for name in (*found.endings, *found.stacks) if name not in linears]
        plan.remarks = list(dict.fromkeys(_remarks(flow, plan, endings, strays)))
    return plan


def _check_heads(traced: Trace, endings: Mapping[str, Ending], ranks: int) -> None:
    for path, ending in endings.items():
        if ending.heads % ranks:
            problem = f"{counted(ending.heads, 'attention head')}, which cannot be divided among {ranks} ranks"
        elif ending.kv_heads % ranks and ranks % ending.kv_heads:
            problem = (
                f"{ending.kv_heads} key and value heads, which neither divide among {ranks} ranks nor those by them"
            )
        else:
            continue
        usable = [
            str(count)
            for count in range(1, ending.heads + 1)
            if not ending.heads % count and not (ending.kv_heads % count and count % ending.kv_heads)
        ]
        block = _block_path(next(n for n in traced.graph.nodes if "call" in n.meta and n.meta["call"].path == path))
        raise ValueError(f"{block or 'the model'} has {problem}; the number of ranks can be {', '.join(usable)}")


def _draft(flow: Flow) -> Plan:
    plan = Plan(flow.ranks)
    for node in flow.rows:
        plan.projections[node.meta["call"].path] = Projection("rows", node.meta["call"].form)
    for node in flow.held:
        if "call" in node.meta and all(user is not node for user, _ in flow.edges[first_input(node)]):
            plan.projections[node.meta["call"].path] = Projection("columns", node.meta["call"].form)
    for node, held in flow.held.items():
        if name := node.meta.get("name"):
            for axis, table in held.items():
                plan.splits[name] = Split(shape(node), axis, tuple(map(runs_of, table)))
            if node.meta["is_parameter"] and is_shared(held):
                plan.around(flow.site_of(node) or "").summed.append(name)
    for (call, _), cuts in flow.cuts.items():
        plan.around(call.path).cuts += [cut for cut in cuts if cut not in plan.around(call.path).cuts]
    return plan


def _block_path(last: Node) -> str:
    """Returns the path of the innermost module that holds both a block's `last` linear and the linear before it."""
    seen, waiting = {last}, [last]
    for node in waiting:
        if "call" in node.meta and node is not last:
            pairs = zip(*(each.meta["call"].path.split(".") for each in (node, last)), strict=False)
            return ".".join(ours for ours, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
        waiting += [source for source in node.all_input_nodes if source not in seen]
        seen.update(node.all_input_nodes)
    return last.meta["call"].path


def _blocks(flow: Flow, plan: Plan, endings: Mapping[str, Ending]) -> Iterator[Block]:
    calls = _calls(flow.trace)
    for path, node in {node.meta["call"].path: node for node in reversed(flow.rows)}.items():
        ending, channels = endings[path], shape(first_input(node))[-1]
        detail = f"{channels // plan.ranks:,} of {channels:,} channels"
        if ending.heads:
            detail = f"{ending.heads // plan.ranks} of {counted(ending.heads, 'head')}"
        if ending.kv_heads != ending.heads:
            detail += f", {max(ending.kv_heads // plan.ranks, 1)} of {ending.kv_heads} for keys and values"
        reduced = 0 if plan.projections[path].defers else shape(node)[-1] * dtype(node).itemsize
        yield Block(ending.kind, _block_path(node), detail, reduced, calls[path])


def _cache_bytes(traced: Trace, plan: Plan, endings: Mapping[str, Ending]) -> tuple[int, int]:
    calls, whole, own = _calls(traced), 0, 0
    attentions = {id(ending): (path, ending) for path, ending in endings.items()}  # an adapter has the same ending
    for path, ending in attentions.values():
        heads = max(ending.kv_heads // plan.ranks, 1) if path in plan.projections else ending.kv_heads
        whole += calls[path] * ending.kv_heads * ending.kv_bytes
        own += calls[path] * heads * ending.kv_bytes
    return whole, own


def _calls(traced: Trace) -> Counter[str]:
    """Counts how often each module runs in the first traced call of the model."""
    return Counter(call.path for call in itertools.takewhile(lambda call: call.path, traced.calls[1:]))


def _remarks(flow: Flow, plan: Plan, endings: Mapping[str, Ending], strays: Sequence[str]) -> Iterator[Remark]:
    def remark(path: str, reason: str, source: str = "") -> Remark:
        return Remark("declined", "shard", path, source, f"it stays whole on every rank: {reason}")

    linears = {node.meta["call"].path: node for node in flow.trace.graph.nodes if "call" in node.meta}
    reported = []
    for path in (path for path in endings if path in flow.refused):
        reported.append(_block_path(linears[path]))
        yield remark(reported[-1], flow.refused[path].reason, flow.refused[path].source)
    for name in (name for name in strays if name not in plan.splits):
        reported.append(name.rpartition(".")[0])
        yield remark(reported[-1], f"the linear with the weight {name} is not a module of its own")
    # An output head lies outside the layers and is replicated by design, as is the narrow factor of an adapter.
    has_layers = any(unnumbered(path) != path for path in plan.projections)
    for path, node in linears.items():
        neighbours = [each.meta["call"].path for each in (first_input(node), *node.users) if "call" in each.meta]
        is_reported = any(f"{path}.".startswith(f"{each}.") or not each for each in reported)
        is_head = unnumbered(path) == path and (has_layers or ("." not in path and bool(plan.projections)))
        if not (is_reported or is_head or any(each in plan.projections for each in (path, *neighbours))):
            yield remark(path, _UNRECOGNISED, node.meta["source"])
    ran = {call.path for call in flow.trace.calls}
    for path, module in flow.trace.model.named_modules():
        is_layer = path.rpartition(".")[2].isdigit() and unnumbered(path).count("*") == 1
        if (
            is_layer
            and not any(f"{each}.".startswith(f"{path}.") for each in ran)
            and next(module.children(), None) is not None
        ):
            yield remark(path, "no traced call runs it; pass inputs that do")
    if not (plan.projections or reported or linears):
        yield remark("", "no attention or MLP was recognised in it")
