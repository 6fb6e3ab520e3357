"""Runs a model's own code on one rank's shards, and checks each op against what the plan expects."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.fx import Node, map_arg
from torch.nn import Module, Parameter

from fxfuse.patterns.nodes import arguments, aten, first_input, is_op
from fxfuse.private import OpOverload
from fxfuse.private.distributed import without_modes
from fxfuse.sharding.flow import Flow, local_shape
from fxfuse.sharding.forwards import cut_arguments, set_attribute
from fxfuse.sharding.linears import product
from fxfuse.sharding.literals import Resizing
from fxfuse.sharding.plan import Plan, owner_of
from fxfuse.sharding.rules import EXPANSIONS, FILLS, REPEATS, RESHAPES, read_by, shape
from fxfuse.sharding.trace import ScenarioFailed, run_scenarios
from fxfuse.sharding.tracing import Call, Recorder, stored, tensor_arguments

# These ops are not compared: their effect shows in the next op's shapes, and code may skip them, as for one KV group.
_SHAPE_OPS = (*RESHAPES, *EXPANSIONS, *REPEATS, aten.contiguous, aten.clone, aten.alias)


@dataclass(frozen=True)
class Step:
    """One op of a dry run, with its constants and the origin of each input. `shapes` of None match any shapes."""

    target: Any
    constants: str
    origins: tuple[Hashable, ...]
    shapes: tuple[tuple[int, ...], ...] | None
    start: int | None  # of a slice


class _Mismatch(BaseException):
    """Aborts a dry run at an op that differs from the plan. It is no `Exception`, so that the model cannot catch it."""


class DryRun:
    """Holds the `steps` that rank 0 must run, and the `nodes` of the unsharded trace that they correspond to."""

    def __init__(self, flow: Flow) -> None:
        self.flow, self.steps, self.nodes = flow, list[Step](), list[Node]()
        self.rows = set(flow.rows)
        origins, loose = _Origins(), set[Node]()
        for node in flow.trace.graph.nodes:
            if node not in flow.live and any(s in flow.held or s in loose for s in node.all_input_nodes):
                loose.add(node)
            if node.op == "call_function" and not _is_shape_op(node):
                needed = {need.source: need.held for user, need in self._needs(node)}
                held = [flow.held.get(source) or needed.get(source, {}) for source in read_by(node)]
                shapes = [*map(local_shape, map(shape, read_by(node)), held), self.shape(node)]
                start = node.args[2] if is_op(node, aten.slice) else None
                if start and node.args[1] in held[0]:
                    start = int(held[0][node.args[1]][0, :start].sum())  # type: ignore[index, misc]
                is_loose = node in loose or any(s in loose for s in node.all_input_nodes)
                step = origins.step(node, len(self.steps), None if is_loose else tuple(shapes), start)  # type: ignore[arg-type]
                self.steps.append(step)
                self.nodes.append(node)
        output = flow.trace.graph.output_node()
        self.outputs = [None if node in loose else self.shape(node) for node in output.all_input_nodes]

    def shape(self, node: Node) -> tuple[int, ...]:
        return local_shape(shape(node), self.flow.held.get(node, {}))

    def _needs(self, node: Node) -> Iterator[Any]:
        return (edge for source in read_by(node) for edge in self.flow.edges[source] if edge[0] is node)

    def first_mismatch(self, plan: Plan) -> int | None:
        """Runs the model under `plan`, and returns the index of the first step that differs or raises, or None."""
        trace, checker = self.flow.trace, _StepChecker(self, plan)
        placeholders = [node for node in trace.graph.find_nodes(op="placeholder") if self.flow.held.get(node)]
        parts = {node.meta["name"] or node.meta["input"]: self.shape(node) for node in placeholders}

        def prepare(model: Module, inputs: Mapping[Hashable, Tensor]) -> None:
            tensors: dict[Hashable, Tensor] = {**dict(stored(model)), **inputs}  # type: ignore[dict-item]
            smaller = {id(tensors[name]): tensors[name].new_zeros(sizes) for name, sizes in parts.items()}
            for name, tensor in tensors.items():
                if (part := smaller.get(id(tensor))) is None:
                    continue
                if not isinstance(tensor, Parameter):
                    tensor.data = part
                    continue
                # A copy with real values shares its parameters with the model, so they are replaced and not changed.
                part = smaller[id(tensor)] = part if isinstance(part, Parameter) else Parameter(part, False)
                setattr(*owner_of(model, str(name)), part)
            for (path, names), value in plan.attributes.items():
                set_attribute(model.get_submodule(path), names, value)

        try:
            run_scenarios(trace.model, trace.scenarios, checker, is_fake=trace.is_fake, prepare=prepare)
        except (_Mismatch, ScenarioFailed):
            return min(checker.done, len(self.steps) - 1)
        outputs = [shape(node) for node in checker.graph.output_node().all_input_nodes]
        is_same = len(outputs) == len(self.outputs) and all(
            expected in (None, actual) for expected, actual in zip(self.outputs, outputs, strict=True)
        )
        return None if is_same and checker.done == len(self.steps) else min(checker.done, len(self.steps) - 1)


class _Origins:
    def __init__(self) -> None:
        self._numbers: dict[Node, int] = {}

    def step(self, node: Node, number: int, shapes: tuple[tuple[int, ...], ...] | None, start: int | None) -> Step:
        self._numbers[node] = number
        named = arguments(node) if isinstance(node.target, OpOverload) else dict(enumerate(node.args))
        sizes = ("size",) if is_op(node, *FILLS) else ("start", "end") if is_op(node, aten.slice) else ("enable_gqa",)
        constants = map_arg([each for name, each in named.items() if name not in sizes], lambda _: None)  # type: ignore[arg-type, return-value]
        return Step(node.target, repr(constants), tuple(map(self._of, read_by(node))), shapes, start)

    def _of(self, node: Node) -> Hashable:
        while _is_shape_op(node):
            node = first_input(node)
        if node.op != "placeholder":
            return self._numbers[node]
        return node.meta["name"] or node.meta["input"] or _literal(node.meta["val"])


def _literal(tensor: Tensor) -> str | None:
    """Returns as text the values of a small constant such as `torch.tensor(self.heads)`, or None for other tensors."""
    with without_modes():
        return str(tensor.tolist()) if type(tensor) is Tensor and not tensor.is_meta and tensor.numel() <= 256 else None


def _is_shape_op(node: Node) -> bool:
    is_all = is_op(node, aten.slice) and shape(node) == shape(first_input(node))
    return is_all or (is_op(node, *_SHAPE_OPS) and len(read_by(node)) == 1)


class _StepChecker(Recorder):
    def __init__(self, dry_run: DryRun, plan: Plan) -> None:
        super().__init__()
        self.done, self._dry_run, self._plan, self._origins = 0, dry_run, plan, _Origins()

    def add(self, target: Any, args: Any, kwargs: Any, result: Any) -> Node:
        node = super().add(target, args, kwargs, result)
        if not _is_shape_op(node):
            if self.done == len(self._dry_run.steps):
                raise _Mismatch
            expected = self._dry_run.steps[self.done]
            shapes = expected.shapes and (*map(shape, read_by(node)), shape(node))
            start = node.args[2] if is_op(node, aten.slice) and shapes else expected.start
            with self.muted():
                if self._origins.step(node, self.done, shapes, start) != expected:  # type: ignore[arg-type]
                    raise _Mismatch
            self.done += 1
        return node

    def run(self, call: Call, module: Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        calls = self._dry_run.flow.trace.calls
        if len(self.calls) > len(calls) or (original := calls[len(self.calls) - 1]).path != call.path:
            raise _Mismatch
        if original.form is not None:
            output = product(args[0], module, original.form)
            node = self._dry_run.nodes[self.done - 1]
            if node in self._dry_run.rows and not self._dry_run.flow.trace.is_fake:
                with self.muted():  # stand in for the all-reduce, so that branches on values go as traced
                    output.copy_(node.meta["result"])
            return output
        if (around := self._plan.surroundings.get(call.path)) is None:
            return forward(*args, **kwargs)
        with self.muted():
            args, kwargs = cut_arguments(around.cuts, args, kwargs, rank=0, group=None)
        for place, tensor in tensor_arguments(args, kwargs):
            if tuple(tensor.shape) != shape(whole := call.inputs[place]):
                self.add(aten.alias.default, (whole,), {}, tensor)
        if around.sizes is None:
            return forward(*args, **kwargs)
        with Resizing(around.sizes):
            return forward(*args, **kwargs)

    def as_linear(self, call: Call, module: Module, x: Tensor, output: Tensor, start: Node | None) -> Tensor:
        return output
