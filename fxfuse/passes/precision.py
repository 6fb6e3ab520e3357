"""Chooses the linears that run in lower precision, and gives their ops the quantised weights as new inputs."""

from __future__ import annotations

import fnmatch
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Graph, Node

from fxfuse import private
from fxfuse.codegen import kernel
from fxfuse.codegen.experts.spec import ExpertsSpec, Stack
from fxfuse.codegen.matmul.adapters import after_downs
from fxfuse.codegen.matmul.scaled import Scaled, rescaled, rows_in_fp8
from fxfuse.codegen.matmul.spec import MatmulSpec
from fxfuse.codegen.row.spec import Operand, Output, RowSpec
from fxfuse.ir.expr import operand
from fxfuse.ir.limits import MAX_ROW_WIDTH
from fxfuse.ir.quantisation import DEQUANTISE
from fxfuse.ir.recipe import FP8Recipe
from fxfuse.options import Options
from fxfuse.passes.edit import Builder
from fxfuse.passes.recognise import Recognised
from fxfuse.patterns.effects import Storages
from fxfuse.patterns.experts import Routed
from fxfuse.patterns.nodes import (
    Miss,
    arguments,
    aten,
    dtype,
    first_input,
    is_cast,
    is_op,
    rank,
    shape,
    swaps_last_axes,
    value,
)
from fxfuse.patterns.origin import module_of
from fxfuse.patterns.projections import Linear
from fxfuse.private import dynamo
from fxfuse.weights import int4
from fxfuse.weights.extra_inputs import ExtraInputs
from fxfuse.weights.quantised import FORMATS, Quantised, stored_as, why_no_fp8
from fxfuse.weights.state import WeightState

Call = Callable[..., list[Node]]


@dataclass(frozen=True)
class _Stored:
    """A linear's weight as a parameter, the axis of its output channels, and the slices that the linear takes."""

    parameter: Node
    axis: int
    slices: tuple[tuple[Any, ...], ...]


class Precision:
    """Lowers the precision of the linears in one graph, whose placeholders stand for `inputs`."""

    def __init__(
        self, graph: Graph, inputs: Sequence[Any], options: Options, weights: WeightState, *, trains: bool
    ) -> None:
        self.graph, self.options, self.weights, self.trains = graph, options, weights, trains
        self.given = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=False))
        self.places = {node: place for place, node in enumerate(self.given)}
        self.recipe = options.precision if isinstance(options.precision, FP8Recipe) else None
        self.extra_inputs = ExtraInputs(name_of=weights.name_of, records=trains)
        self._stored: dict[Node, _Stored] = {}
        self._codes: dict[tuple[Node, int], tuple[Node, Node]] = {}
        self._amaxes: Node | None = None

    def choose(self, found: Recognised, paths: Mapping[int, str]) -> None:
        """Sets `meta["precision"]` on each eligible linear. Only linears of equal precision may share a launch."""
        linears = [match for match in found.rules if isinstance(match, Linear)]
        if self.options.precision is None or (self.recipe and not (self.trains or self.recipe.in_eval)):
            return
        stored, storages = {linear: each for linear in linears if (each := _stored(linear))}, Storages(self.graph)
        ends = self._first_and_last([each.parameter for linear, each in stored.items() if type(linear) is Linear])
        choosers = {node for linear in linears if isinstance(linear, Routed) for node in _choosing(linear)}
        for linear in linears:
            if linear.quantised:
                reason: str | None = "its library has quantised it already"
            elif linear not in stored or storages.is_written(stored[linear].parameter):
                reason = "its weight is computed or written in the call"
            elif linear.root in choosers and not isinstance(self.given[stored[linear].parameter], Quantised):
                reason = "its results choose the experts"
            else:
                reason = self._why_ineligible(linear, stored[linear], ends, module_of(linear.root, paths))
            if reason:
                found.misses.append(Miss(linear.root, "precision", f"it keeps its precision: {reason}", "declined"))
            else:
                self._stored[linear.root] = stored[linear]
                in_int8 = self.options.precision == "int4" and isinstance(linear, Routed)
                linear.root.meta["precision"] = "fp8" if self.recipe else "int8" if in_int8 else self.options.precision

    def call(
        self, call: Call, linears: Sequence[Linear], spec: MatmulSpec | ExpertsSpec, tensors: list[Any], new: Builder
    ) -> list[Node]:
        """Adds the low-precision op for a group of `linears` to the graph, through `call`, and returns its outputs."""
        stored = [self._stored[linear.root] for linear in linears]
        if isinstance(spec, ExpertsSpec):  # only their weights are quantised
            named, weights = spec.split(tensors), [self._weight(each, new) for each in stored]
            stacks = [Stack(w.values, old.bias, w.scale) for old, w in zip(named.stacks, weights, strict=True)]
            return call(replace(spec, scaled=True), replace(named, stacks=stacks).flat(), new)
        if self.recipe:
            amaxes = [self._amaxes_of(each, new, self.recipe) for each in stored if self.recipe.scaling == "delayed"]
            return call(replace(spec, recipe=self.recipe), tensors, new, extras=amaxes)
        if self.options.precision == "int4":
            in_order = (self._weight(each, new) for each in stored)

            def in_int4(linear: kernel.Linear[Node]) -> kernel.Linear[Node]:
                weight = next(in_order)
                return kernel.Linear(linear.x, weight.values, linear.bias, _unbound(weight.scale, new))

            return call(*spec.with_weights(tensors, in_int4, int4.INT4), new)
        tensors = list(tensors)
        for linear, each in zip(spec.linears(range(len(tensors))), stored, strict=True):
            tensors[linear.weight] = self._weight(each, new)
        # Rounding has no gradient, so a call that needs gradients has only its frozen weights in FP8, not its inputs.
        if self.options.precision == "fp8" and not self.trains:
            spec, tensors = after_downs(lambda downs, own: call(downs, own, new), spec, tensors)
            for x in range(spec.inputs):
                plain = RowSpec((Operand(dtype(tensors[x])),), (Output(operand(0), dtype(tensors[x])),))
                sources = spec.split(tensors).prologue or [tensors[x]]
                codes, scales = call(rows_in_fp8(spec.prologue or plain), sources, new)
                tensors[x] = Scaled(codes, scales, by_row=True)
            spec, tensors = spec.after_prologue(tensors, tensors[0]) if spec.prologue else (spec, tensors)
        return call(*rescaled(spec, tensors), new)

    def finish(self) -> ExtraInputs:
        """Dequantises freed weights that torch still reads, and returns the new inputs. Call it after `remove_dead`."""
        for node, given in self.given.items():
            if isinstance(given, Quantised):
                codes, scales = self._inputs_for(node, given.axis)
                for user in list(node.users):
                    new = Builder(user, origin=codes)
                    weight = _dequantised(codes, scales, given.dtype, new)
                    weight = new.swap_last_axes(weight) if given.axis else weight
                    user.replace_input_with(node, new.call(aten.contiguous.default, weight))
                self.graph.erase_node(node)
                self.extra_inputs.dropped.add(self.places[node])
        if not self.options.keep_weights:
            unread = (
                (node, axis)
                for node, axis in self._codes
                if not node.users and self.places[node] not in self.extra_inputs.dropped
            )
            self.weights.unfreed |= {self.weights.name_of(self.given[node]): axis for node, axis in unread}
        return self.extra_inputs

    def _first_and_last(self, parameters: Sequence[Node]) -> dict[Node, str]:
        """Labels the weights of the model's first and last linear. After graph breaks, a graph may have neither."""
        if not parameters:
            return {}
        model, first = self.weights.model, self.weights.name_of(self.given[parameters[0]])
        self.weights.first_linear = self.weights.first_linear or first
        ends = {parameters[0]: "first"} if self.weights.first_linear == first else {}
        matrices = [p for _, p in model.named_parameters(remove_duplicate=False) if p.dim() == 2] if model else []
        has_last = any(given is matrix for matrix in matrices[-1:] for given in self.given.values())
        return {parameters[-1]: "last"} | ends if ends or has_last else ends

    def _why_ineligible(self, linear: Linear, stored: _Stored, ends: Mapping[Node, str], module: str) -> str | None:
        given, sizes = self.given[stored.parameter], shape(linear.weight)
        if isinstance(given, Quantised):
            return None if given.axis == stored.axis else "its weight was quantised along the other axis"
        if stored.parameter in ends:
            return f"it is the {ends[stored.parameter]} linear"
        if excluded_by(self.options.exclude, module) or excluded_by(self.options.exclude, self.weights.name_of(given)):
            return "exclude names it"
        if not all(isinstance(size, int) and size for size in sizes):
            return "its weight is empty, or has no fixed size"
        if isinstance(linear, Routed) and self.recipe:
            return "an FP8Recipe does not train experts in FP8"
        if self.options.precision == "int4" and not isinstance(linear, Routed):
            if reason := int4.INT4.why_unreadable(value(linear.weight).shape[int(not linear.transposed)]):
                return reason
        elif self.options.uses_fp8:
            if any(size % 16 for size in sizes) and not isinstance(linear, Routed):
                return f"FP8 takes sizes that are multiples of 16, not {sizes[0]} x {sizes[1]}"
            if not self.recipe and shape(linear.x)[-1] > MAX_ROW_WIDTH:
                return f"its input is wider than {MAX_ROW_WIDTH:,}"
            if reason := why_no_fp8([value(linear.root).device]):
                return reason
        if self.trains and given.requires_grad and not self.recipe:
            return "its weight needs a gradient; freeze it, call the model under torch.no_grad(), or use an FP8Recipe"
        return None

    def _amaxes_of(self, stored: _Stored, new: Builder, recipe: FP8Recipe) -> Node:
        """Returns a weight's row of amaxes. Its uses share the row and so sum their amaxes, which costs FP8 little."""
        if self._amaxes is None:
            self.extra_inputs.scaled = list(
                dict.fromkeys(self.places[each.parameter] for each in self._stored.values())
            )
            self.extra_inputs.histories = self.weights.histories_for(recipe)
            like = next(iter(self._stored.values())).parameter
            self._amaxes = self._input("amaxes", like, (len(self.extra_inputs.scaled), 3), torch.float32)
            value(self._amaxes).requires_grad_(self.trains)
        row = new.call(aten.select.int, self._amaxes, 0, self.extra_inputs.scaled.index(self.places[stored.parameter]))
        return new.call(aten.to.device, row, value(stored.parameter).device, torch.float32)

    def _weight(self, stored: _Stored, new: Builder) -> Scaled:
        codes, scales = self._inputs_for(stored.parameter, stored.axis)
        axis = rank(codes) - 2
        for bounds in stored.slices:
            codes, scales = (new.call(aten.slice.Tensor, each, axis, *bounds) for each in (codes, scales))
        return Scaled(codes, scales, by_row=True)

    def _inputs_for(self, parameter: Node, axis: int) -> tuple[Node, Node]:
        if (parameter, axis) not in self._codes:
            given, sizes = self.given[parameter], (*shape(parameter)[:-2], *shape(parameter)[-2:][:: -1 if axis else 1])
            asked = given.codes.dtype if isinstance(given, Quantised) else FORMATS[str(self.options.precision)]
            storage_dtype = stored_as(asked, len(sizes))
            self.extra_inputs.weights.append((self.places[parameter], storage_dtype, axis))
            name = parameter.name + "_t" * axis  # a tied weight may be quantised along both axes
            is_int4 = storage_dtype == int4.CODES
            of_codes, of_scales = int4.shapes(*sizes) if is_int4 else (sizes, sizes[:-1])
            codes = self._input(f"{name}_codes", parameter, of_codes, storage_dtype)
            scales = self._input(f"{name}_scales", parameter, of_scales, int4.SCALES if is_int4 else torch.float32)
            self._codes[parameter, axis] = codes, scales
        return self._codes[parameter, axis]

    def _input(self, name: str, like: Node, sizes: Sequence[int], storage_dtype: torch.dtype) -> Node:
        with self.graph.inserting_after(self.graph.find_nodes(op="placeholder")[-1]):
            node = self.graph.placeholder(name)
        with private.faking(value(like)), torch.inference_mode(False):
            node.meta.update(
                val=torch.empty(sizes, dtype=storage_dtype, device=value(like).device), is_parameter=name != "amaxes"
            )
        dynamo.mark_added_input(node)
        return node


def _unbound(scales: Node, new: Builder) -> tuple[Node, ...]:
    """Returns the scales and the zero points of an int4 weight."""
    return tuple(new.call(aten.select.int, scales, 2, index) for index in range(2))


def _dequantised(codes: Node, scales: Node, result: torch.dtype, new: Builder) -> Node:
    if dtype(codes) == int4.CODES:
        return new.call(DEQUANTISE, codes, list(_unbound(scales, new)), int4.INT4.name, result)
    values, factors = new.call(aten.to.dtype, codes, torch.float32), new.call(aten.unsqueeze.default, scales, -1)
    return new.call(aten.to.dtype, new.call(aten.mul.Tensor, values, factors), result)


def excluded_by(globs: Iterable[str], path: str) -> list[str]:
    """Returns the globs that match `path` or one of its parent modules, by the whole name or by a dotted suffix."""
    return [glob for glob in globs if fnmatch.fnmatchcase(f".{path}.", f"*.{glob}.*")]


def _choosing(experts: Routed) -> set[Node]:
    """Returns the nodes that lead to the ids, back to the products that give their scores."""
    found, waiting = set[Node](), [experts.ids]
    while waiting:
        node = waiting.pop()
        if node not in found and node is not experts.x and not isinstance(value(node), torch.SymInt):
            found.add(node)
            waiting += [] if is_op(node, aten.linear, aten.matmul) else node.all_input_nodes
    return found


def _stored(linear: Linear) -> _Stored | None:
    node, axis, slices = linear.weight, int(linear.transposed), list[tuple[Any, ...]]()
    while node.op != "placeholder":
        if swaps_last_axes(node):
            axis = 1 - axis
        elif is_op(node, aten.slice) and arguments(node)["dim"] % rank(node) == rank(node) - 2 + axis:
            slices.insert(0, tuple(arguments(node)[name] for name in ("start", "end", "step")))
        elif not (is_cast(node) or is_op(node, aten.detach)):
            return None
        node = first_input(node)
    return _Stored(node, axis, tuple(slices)) if node.meta.get("is_parameter") else None
