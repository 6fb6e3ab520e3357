"""Finds the smallest change to a model's constants, such as head counts, that makes its code fit sharded weights.

The code may take a head count from an attribute, from its config or from a literal. Names are ignored: a change is kept
only if the dry run gets further with it, and in the end every op must be as the plan expects.
"""

from __future__ import annotations

import copy
import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from torch import Tensor
from torch.fx import Node
from torch.nn import Module

from fxfuse.patterns.nodes import aten, first_input, is_op
from fxfuse.reports.text import unnumbered
from fxfuse.sharding.dry_run import DryRun
from fxfuse.sharding.plan import Plan, Sizes
from fxfuse.sharding.rules import EXPANSIONS, RESHAPES, shape

MAX_TRIALS = 200  # for one kind of module
_REASON = "its code fixes a size in a way that cannot follow the split"


@dataclass(frozen=True)
class _Change:
    """A new attribute value for all modules of one `kind`. With no `names`, their literal sizes are replaced."""

    kind: Hashable
    names: tuple[str, ...] = ()
    old: Any = None
    new: Any = None


def fit_constants(dry_run: DryRun, plan: Plan) -> Plan | None:
    """Returns `plan` with constants that pass the dry run. If none do, it marks the block replicated and gives None."""
    search, reached = _Search(dry_run), dry_run.first_mismatch(plan)
    while reached is not None:
        kinds = search.kinds_at(reached)
        if (found := search.get_past(kinds, plan, reached, iter(range(MAX_TRIALS)))) is None:
            nodes = [node for path in search.alike[kinds[0]] for node in search.nodes[path]]
            dry_run.flow.give_up(nodes, _REASON, dry_run.nodes[reached].meta["source"])
            return None
        plan, reached = found
    return plan


class _Search:
    def __init__(self, dry_run: DryRun) -> None:
        self._dry_run, self._model = dry_run, dry_run.flow.trace.model
        self.nodes: dict[str, list[Node]] = defaultdict(list)  # the nodes in sharded blocks, by their module's path
        for node in (*dry_run.flow.held, *dry_run.flow.rows):
            if node.meta["calls"]:
                self.nodes[node.meta["calls"][-1].path].append(node)
        self._kinds: dict[str, Hashable] = {}
        self._ratios: dict[Hashable, list[Fraction]] = {}
        self.alike: dict[Hashable, list[str]] = defaultdict(list)
        for path, nodes in self.nodes.items():
            pairs = {pair for node in nodes for pair in zip(dry_run.shape(node), shape(node), strict=True) if pair[1]}
            ratios = {Fraction(*pair) for pair in pairs} | {Fraction(1, dry_run.flow.ranks)}
            ratios = {a / b for a in ratios for b in (*ratios, Fraction(1)) if a < b}
            kind: Any = type(self._model.get_submodule(path)), unnumbered(path), frozenset(ratios)
            self._kinds[path] = kind
            self._ratios[kind] = sorted(ratios)
            self.alike[kind].append(path)

    def kinds_at(self, step: int) -> list[Hashable]:
        """Returns the kinds of the modules whose code ran just before `step`, the likeliest culprit first."""
        nodes, found = self._dry_run.nodes, list[str]()
        for node in itertools.chain(nodes[step::-1], nodes[step:]):
            found += [call.path for call in reversed(node.meta["calls"]) if call.path in self.nodes]
            if found and node is not nodes[step]:
                break
        return list(dict.fromkeys(self._kinds[path] for path in found))

    def get_past(
        self, kinds: Sequence[Hashable], plan: Plan, reached: int, budget: Iterator[int]
    ) -> tuple[Plan, int | None] | None:
        """Returns a plan that gets the dry run past these modules, and its next mismatch, or None. It backtracks."""
        for changes, _ in zip(self.trials(kinds, plan), budget, strict=False):
            tried = self.changed(plan, changes)
            further = self._dry_run.first_mismatch(tried)
            if further is None or (further > reached and self.kinds_at(further)[0] not in kinds):
                return tried, further
            share = itertools.islice(budget, MAX_TRIALS // 4)
            if further > reached and (found := self.get_past(kinds, tried, further, share)):
                return found
        return None

    def trials(self, kinds: Sequence[Hashable], plan: Plan) -> Iterator[tuple[_Change, ...]]:
        """Yields sets of changes to try: small sets first, and a module's attributes before its config and literals."""
        own, rest, literals = list[_Change](), list[_Change](), list[_Change]()
        for kind in kinds:
            path = self.alike[kind][0]
            for names, old in _numbers(self._model.get_submodule(path)):
                news = [] if (path, names) in plan.attributes else [_scaled(old, r) for r in self._ratios[kind]]
                (own if len(names) == 1 else rest).extend(_Change(kind, names, old, new) for new in news if new)
            if path not in plan.surroundings or plan.surroundings[path].sizes is None:
                literals.append(_Change(kind))
        # A config has many numbers, so we try only those that are a size of some sharded tensor.
        sizes = {size for kind in kinds for node in self.nodes[self.alike[kind][0]] for size in shape(node)}
        rest = [change for change in rest if change.old in sizes]
        for count, changes in ((1, own + rest + literals), (2, literals + own + rest), (3, own)):
            for chosen in itertools.combinations(changes, count):
                if len({(change.kind, change.names) for change in chosen}) == count:
                    yield chosen

    def changed(self, plan: Plan, changes: Sequence[_Change]) -> Plan:
        plan = copy.copy(plan)
        plan.attributes, plan.surroundings = dict(plan.attributes), copy.deepcopy(plan.surroundings)
        for change in changes:
            for path in self.alike[change.kind]:
                if not change.names:
                    plan.around(path).sizes = self._sizes(self.nodes[path])
                elif (change.names, change.old) in _numbers(self._model.get_submodule(path)):
                    plan.attributes[path, change.names] = change.new
        return plan

    def _sizes(self, nodes: Sequence[Node]) -> Sizes:
        held, local = self._dry_run.flow.held, self._dry_run.shape
        reshapes: dict[tuple[int, int], set[tuple[int, int, int, int]]] = defaultdict(set)
        bounds, expansions = set(), set()
        for node in nodes:
            source = first_input(node) if node.all_input_nodes else node
            for axis in held.get(node, ()):
                both = shape(node)[axis], local(node)[axis]
                if is_op(node, *RESHAPES):
                    reshapes[len(shape(source)), len(shape(node))].add((axis, local(source)[-1], *both))
                elif is_op(node, *EXPANSIONS):
                    expansions.add((axis - len(shape(node)), *both))
            if is_op(node, aten.slice) and (table := held.get(source, {}).get(node.args[1])) is not None:  # type: ignore[arg-type]
                places: Any = node.args[2:4]
                bounds |= {(int(table[0].sum()), place, int(table[0, :place].sum())) for place in places}
        certain = [
            (*key, min(found)[0], tuple(sorted(each[1:] for each in found)))
            for key, found in reshapes.items()
            if len({each[0] for each in found}) == 1
        ]
        return Sizes(tuple(sorted(certain)), tuple(sorted(bounds)), tuple(sorted(expansions)))


def _numbers(module: Module) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yields the path and value of each integer or integer list on `module` and on the plain objects that it holds."""
    for name, held in vars(module).items():
        if _is_count(held):
            yield (name,), held
        elif hasattr(held, "__dict__") and not isinstance(held, Module | Tensor) and not callable(held):
            yield from (((name, field), each) for field, each in vars(held).items() if _is_count(each))


def _is_count(value: Any) -> bool:
    if type(value) in (tuple, list):
        return bool(value) and all(type(each) is int for each in value)
    return type(value) is int and value > 1


def _scaled(old: Any, ratio: Fraction) -> Any:
    """Returns an integer or a list of them times `ratio`, or None if a result is not a whole number."""
    if type(old) is int:
        return int(old * ratio) if (old * ratio).denominator == 1 else None
    new = [_scaled(each, ratio) for each in old]
    return type(old)(new) if all(new) else None
