"""Runs a rewritten graph, and checks each op against the subgraph that it replaced, on the very same inputs."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Interpreter, Node
from torch.fx.node import map_aggregate

from fxfuse.passes.history import History, Rewrite
from fxfuse.patterns.effects import written_by
from fxfuse.reports.text import summary
from fxfuse.runtime.accuracy import Comparison, compare

_HALVES = (torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Finding:
    """The check of one rewrite. `worst` compares the result whose error is largest relative to its tolerance."""

    rewrite: Rewrite
    worst: Comparison


class KernelRaised(BaseException):
    """Ends the audit when a kernel raises; the last finding says why. A model's `except Exception` cannot catch it."""


class Audit(Interpreter):
    """Runs a graph, and appends one finding to `findings` for each fused op, in execution order.

    It runs the graph from before the clean-up pass, which still computes all the inputs of the replaced subgraphs.
    """

    def __init__(self, history: History, findings: list[Finding]) -> None:
        super().__init__(history.gm, graph=history.graphs["hand-over"])
        self.extra_traceback = False
        self._findings = findings
        self._renamed = {old: new for rewrite in history.rewrites for old, new in rewrite.results.items()}
        self._nodes = {node.name: node for node in self.graph.nodes}
        self._calls = {rewrite.call: rewrite for rewrite in history.rewrites}
        place = {name: index for index, name in enumerate(self._nodes)}
        self._starts: dict[str, tuple[Rewrite, list[Node]]] = {}
        self._ends: dict[str, Rewrite] = {}
        old = list(history.graphs["group"].nodes)
        for rewrite in history.rewrites:
            members = [node for node in old if node.name in rewrite.members]
            self._starts[next(node.name for node in members if node.name in place)] = rewrite, members
            self._ends[max(rewrite.call, *rewrite.results.values(), key=place.__getitem__)] = rewrite
        self._untouched: dict[str, Any] = {}
        self._exact: dict[str, Any] | None = None
        self._seen: dict[str, Any] = {}  # values of the current rewrite, which the interpreter may have freed

    def run_node(self, node: Node) -> Any:
        if node.name in self._starts:
            self._run_replaced(*self._starts[node.name])
        try:
            result = self._seen[node.name] = super().run_node(node)
        except Exception as error:
            if node.name not in self._calls:
                raise
            raised = Comparison("output", math.inf, 0.0, f"the kernel raised {summary(error)}")
            self._findings.append(Finding(self._calls[node.name], raised))
            raise KernelRaised from error
        if node.name in self._ends:
            self._compare_results(self._ends[node.name])
        return result

    def _run_replaced(self, rewrite: Rewrite, members: Sequence[Node]) -> None:
        read = {source.name for node in members for source in node.all_input_nodes} - rewrite.members
        now = {name: self._nodes[self._renamed.get(name, name)] for name in read}
        inputs = {name: self.env[node] for name, node in now.items()}
        self._seen = {node.name: self.env[node] for node in now.values()}
        self._untouched = _evaluate(members, inputs, in_fp32=False)
        is_half = any(isinstance(each, Tensor) and each.dtype in _HALVES for each in self._untouched.values())
        self._exact = _evaluate(members, inputs, in_fp32=True) if is_half else None

    def _compare_results(self, rewrite: Rewrite) -> None:
        """Appends the rewrite's finding. Only values are compared, since strides may differ where no user can tell."""
        actual = {old: self._seen[new].contiguous() for old, new in rewrite.results.items()}
        comparisons = compare(actual, {name: self._untouched[name].contiguous() for name in actual}, self._exact)
        worst = max(comparisons, key=lambda one: (not one.passed, one.error / (one.allowed or 1.0)))
        self._findings.append(Finding(rewrite, worst))
        self._seen, self._untouched, self._exact = {}, {}, None


def _evaluate(nodes: Sequence[Node], inputs: Mapping[str, Any], *, in_fp32: bool) -> dict[str, Any]:
    """Runs `nodes` and returns every value by name, inputs included. Inputs that they write to are cloned first."""

    def widened(value: Any) -> Any:
        if in_fp32 and isinstance(value, Tensor):
            return value.float() if value.dtype in _HALVES else value
        return torch.float32 if in_fp32 and isinstance(value, torch.dtype) and value in _HALVES else value

    written = {target.name for node in nodes for target in written_by(node)}
    values = {name: widened(value.clone() if name in written else value) for name, value in inputs.items()}
    with contextlib.ExitStack() as stack:
        for device_type in ("cpu", "cuda") if in_fp32 else ():
            if torch.is_autocast_enabled(device_type):
                stack.enter_context(torch.autocast(device_type, enabled=False))
        for node in nodes:
            args, kwargs = map_aggregate(
                (node.args, node.kwargs), lambda each: values[each.name] if isinstance(each, Node) else widened(each)
            )
            values[node.name] = node.target(*args, **kwargs)  # type: ignore[operator]
    return values
