"""Finds the linears that can share an all-reduce."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from torch.fx import Node

from fxfuse.patterns.nodes import aten, dtype, first_input, is_op, only_user
from fxfuse.sharding.flow import Flow
from fxfuse.sharding.plan import Plan
from fxfuse.sharding.rules import shape
from fxfuse.sharding.tracing import Call


def join_parallel_blocks(flow: Flow, plan: Plan) -> None:
    """Lets two blocks share one all-reduce if their results are only ever added together."""
    rows = [node for node in reversed(flow.rows) if not node.meta["call"].is_training]
    chains, first_to = {node: _sums(node) for node in rows}, dict[Node, Node]()
    pairs: dict[tuple[str, str, str], list[set[Node]]] = defaultdict(list)
    for node in rows:
        meeting = next((total for total in chains[node] if total in first_to), None)
        if meeting is None:
            first_to.update(dict.fromkeys(chains[node], node))
        elif (call := _common_call([earlier := first_to[meeting], node, meeting])) is not None:
            on_the_way = {each for row in (earlier, node) for each in chains[row][: chains[row].index(meeting)]}
            pairs[_path(earlier), _path(node), call.path].append(on_the_way)
    counts = Counter(map(_path, rows))
    for (first, second, scope), found in pairs.items():
        if first == second or not len(found) == counts[first] == counts[second] or plan.around(scope).watched:
            continue
        plan.projections[first] = replace(plan.projections[first], scope=scope, defers=True)
        plan.projections[second] = replace(plan.projections[second], scope=scope, collects=True)
        passed = set().union(*found)
        seeing = {c.path for c in flow.trace.calls if not passed.isdisjoint([*c.inputs.values(), *c.outputs])}
        plan.around(scope).is_scope, plan.around(scope).watched = True, sorted(seeing)


def share_inputs(flow: Flow, plan: Plan) -> None:
    """Lets linears that read the same tensor share one all-reduce of its gradient."""
    readers = defaultdict(list)
    for node in flow.held:
        if "call" in node.meta and _path(node) in plan.projections:
            readers[first_input(node)].append(node)
    for siblings in readers.values():
        if len(siblings) > 1 and (call := _common_call(siblings)) is not None:
            plan.around(call.path).is_scope = True
            for path in map(_path, siblings):
                plan.projections[path] = replace(plan.projections[path], scope=call.path)


def _sums(node: Node) -> list[Node]:
    """Returns `node`, followed by the chain of additions in which each is the only reader of the one before."""
    chain = [node]
    while (user := only_user(chain[-1])) is not None and is_op(user, aten.add, aten.add_) and not user.kwargs:
        if (shape(user), dtype(user)) != (shape(node), dtype(node)) or user.args[0] is user.args[1]:
            break
        chain.append(user)
    return chain


def _path(node: Node) -> str:
    return node.meta["call"].path


def _common_call(nodes: Sequence[Node]) -> Call | None:
    return next((c for c in reversed(nodes[0].meta["calls"]) if all(c in n.meta["calls"] for n in nodes)), None)
