"""Compiles each distinct piece of a fused graph once, and writes the program that calls the pieces in order."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from fxfuse import private
from fxfuse.passes.pieces import Piece, is_size, layout_of, outline, structure
from fxfuse.patterns.effects import written_by
from fxfuse.patterns.nodes import first_input, is_getitem, is_tensor, value
from fxfuse.private import dynamo, formula, storage_of, subclasses
from fxfuse.private.dynamo import InductorCode
from fxfuse.runtime.ops import Op
from fxfuse.runtime.program import Program

Compile = Callable[[GraphModule, Sequence[Any]], InductorCode]


class _Function:
    """The source of one function. It frees each tensor after the last line that reads it."""

    def __init__(self, name: str, inputs: Sequence[Node], constants: list[Any], sizes: Mapping[Node, Any]) -> None:
        self.names = {node: f"a{number}" for number, node in enumerate(inputs)}
        self._head, self._constants = f"def {name}({', '.join(self.names.values())}):", constants
        self._symbols = {sizes[node]: self.names[node] for node in reversed(inputs) if node in sizes}
        self._lines: list[tuple[str, list[str]]] = []
        self._reads: list[str] = []
        self._made: list[str] = []

    def assign(self, nodes: Iterable[Node], call: str, *, unpacks: bool = False) -> None:
        names = [self.names.setdefault(node, f"t{len(self.names)}") for node in nodes]
        self._made += names
        self._reads += names
        self.add(f"[{', '.join(names)}] = {call}" if unpacks else f"{names[0]} = {call}")

    def add(self, line: str) -> None:
        self._lines.append((line, self._reads))
        self._reads = []

    def code(self, each: Any) -> str:
        if isinstance(each, Node) and is_size(each):
            return self.number(value(each))
        if isinstance(each, Node) and each.op == "get_attr":
            return self.code(getattr(each.graph.owning_module, str(each.target)))
        if isinstance(each, Node):
            self._reads.append(self.names[each])
            return self.names[each]
        if isinstance(each, list | tuple):
            items = "".join(f"{self.code(item)}, " for item in each)
            return f"[{items}]" if isinstance(each, list) else f"({items})"
        if each is None or type(each) in (int, bool, torch.SymInt):
            return self.number(each)
        index = next((i for i, known in enumerate(self._constants) if known is each), len(self._constants))
        self._constants[index : index + 1] = [each]
        return f"c{index}"

    def number(self, size: Any) -> str:
        expr = formula(size)
        if not isinstance(expr, sympy.Basic):
            return repr(expr)
        if expr not in self._symbols:
            self._symbols[expr] = dynamo.as_python(expr, {each: self._symbols[each] for each in expr.free_symbols})
        return self._symbols[expr]

    def call(self, target: Any, args: Sequence[Any], kwargs: Mapping[str, Any] = {}) -> str:
        arguments = [*map(self.code, args), *(f"{name}={self.code(each)}" for name, each in kwargs.items())]
        return f"{self.code(target)}({', '.join(arguments)})"

    def finish(self, results: Any) -> str:
        lines, unfreed = [f"return {self.code(tuple(results))}"], set(self._made) - set(self._reads)
        for line, reads in reversed(self._lines):
            lines += [f"del {name}" for name in dict.fromkeys(reads) if name in unfreed] + [line]
            unfreed -= set(reads)
        return "\n    ".join([self._head, *reversed(lines)])


@dataclass(frozen=True)
class _Built:
    """One distinct piece: the name of its function, the traced values of its results, and the grad mode after it."""

    name: str
    results: Sequence[Any]
    grad_mode: bool


def assemble(
    gm: GraphModule,
    given: Sequence[Any],
    pieces: Sequence[Piece],
    kernels: Mapping[Any, Op],
    compile_piece: Compile,
) -> Program:
    """`given` are the graph's real inputs, and `kernels` has the ops that an eager piece may call, by target."""
    placeholders = list(gm.graph.find_nodes(op="placeholder"))
    sizes = {node: formula(value(node)) for node in gm.graph.nodes if is_size(node)}
    symbols = {sizes[node]: node for node in reversed(placeholders) if isinstance(sizes.get(node), sympy.Symbol)}
    trained = {node for node, each in zip(placeholders, given, strict=True) if getattr(each, "requires_grad", False)}
    # The passes leave stale strides on the nodes behind a fused op, so each distinct piece is run on fake tensors.
    traced: dict[Node, Any] = {node: value(node) for node in (*placeholders, *sizes)}
    returned = set(gm.graph.output_node().all_input_nodes)
    constants: list[Any] = []
    functions: list[str] = []
    built: dict[Hashable, _Built] = {}
    main, grad_mode = _Function("run", placeholders, constants, sizes), torch.is_grad_enabled()

    for piece in pieces:
        inputs, outputs = piece.inputs(), piece.outputs()
        layouts = tuple((layout_of(traced[node]), node in trained) for node in inputs)
        used = {symbol for layout, _ in layouts for symbol in _symbols_in(layout)}
        all_inputs = [*(symbols[symbol] for symbol in sorted(used, key=str) if symbols[symbol] not in inputs), *inputs]
        places = tuple(all_inputs.index(symbols[symbol]) for symbol in sorted(used, key=str))
        is_returned = tuple(node in returned for node in outputs)
        key = (structure(gm, piece.nodes, inputs, outputs), layouts, places, is_returned, grad_mode)
        if key not in built:
            function = _Function(f"piece{len(built)}", all_inputs, constants, sizes)
            module = outline(gm, piece, all_inputs, outputs)
            fakes = [_input(traced[node], node in trained) for node in all_inputs]
            with torch.set_grad_enabled(grad_mode):
                values = dict(zip([*all_inputs, *piece.nodes], dynamo.run_on_fakes(module, fakes), strict=True))
                after = torch.is_grad_enabled()
            if piece.is_eager:
                _write_calls(function, piece, values, kernels, outputs, returned)
            else:
                with torch.set_grad_enabled(grad_mode):
                    compiled = compile_piece(module, [_input(traced[node], node in trained) for node in all_inputs])
                function.assign(outputs, function.call(compiled, all_inputs), unpacks=True)
                for node in (node for node in outputs if any(user.op != "output" for user in node.users)):
                    function.assign([node], f"with_strides({function.code([node, values[node].stride()])[1:-1]})")
            functions.append(function.finish(outputs))
            built[key] = _Built(f"piece{len(built)}", [values[node] for node in outputs], after)
        traced.update(zip(outputs, built[key].results, strict=True))
        grad_mode = built[key].grad_mode
        main.assign(outputs, f"{built[key].name}{main.code(tuple(all_inputs))}", unpacks=True)

    writes = (target for piece in pieces if piece.is_eager for node in piece.nodes for target in written_by(node))
    if written := _inputs_behind(writes):
        main.add(f"torch.autograd.graph.increment_version({main.code(written)})")
    results = gm.graph.output_node().args[0]
    return Program("\n\n".join([*functions, main.finish(results)]), constants)


def _write_calls(
    function: _Function,
    piece: Piece,
    values: Mapping[Node, Any],
    kernels: Mapping[Any, Op],
    outputs: Sequence[Node],
    returned: set[Node],
) -> None:
    """Writes an eager piece. A chain of views becomes one call, unless autograd or the caller can see it."""
    is_real = {node for node in piece.nodes if node in returned or not kernels}
    for node in reversed(piece.nodes):
        if node in is_real and node.target not in kernels:
            is_real.update(node.all_input_nodes)
    bases: dict[Node, Node] = {}

    def define(node: Node) -> None:
        if node in bases and node not in function.names:
            own, base = values[node], values[bases[node]]
            layout = [bases[node], tuple(own.shape), own.stride(), own.storage_offset() - base.storage_offset()]
            function.assign([node], f"view{function.code(tuple(layout))}")

    def call(node: Node) -> str:
        for each in node.all_input_nodes:
            define(each)
        if is_getitem(node):
            return f"{function.code(node.args[0])}[{function.code(node.args[1])}]"
        return function.call(kernels.get(node.target, node.target), node.args, node.kwargs)

    for node in piece.nodes:
        source = next((each for each in node.all_input_nodes if not is_size(each)), None)
        base: Any = bases.get(source, source)  # type: ignore[arg-type]
        if node in is_real or node.target in kernels or not _views(values[node], values.get(base)):
            function.assign([node], call(node))
        else:
            bases[node] = base
    for node in outputs:
        define(node)


def _views(result: Any, whole: Any) -> bool:
    """Returns whether the tensors of `result` are plain views of the tensor `whole`."""
    return all(
        isinstance(part, Tensor)
        and isinstance(whole, Tensor)
        and storage_of(part) == storage_of(whole)
        and part.dtype == whole.dtype
        and not (part.is_conj() or part.is_neg())
        for part in private.tree_leaves(result)
    )


def _input(traced: Any, is_trained: bool) -> Any:
    if not isinstance(traced, Tensor):
        return dynamo.simplified(traced)
    if subclasses.is_wrapper(traced):  # only an input of the whole graph
        return traced
    with private.faking(traced):
        return traced.detach().requires_grad_(is_trained or traced.requires_grad)


def _symbols_in(layout: Any) -> Iterable[sympy.Symbol]:
    if isinstance(layout, tuple):
        return (symbol for each in layout for symbol in _symbols_in(each))
    return getattr(layout, "free_symbols", ())


def _inputs_behind(written: Iterable[Node]) -> list[Node]:
    found: dict[Node, None] = {}
    for node in written:
        while node.op != "placeholder" and (is_getitem(node) or getattr(node.target, "is_view", False)):
            node = first_input(node)
        if node.op == "placeholder" and is_tensor(node):
            found[node] = None
    return list(found)
