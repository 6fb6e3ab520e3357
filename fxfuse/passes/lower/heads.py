"""Lowers per-head ops to one formula, in which column rearrangements have become the indices of its loads."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from torch.fx import Node

from fxfuse.codegen.heads.spec import HeadFormula, HeadsSpec, JoinedHeadsSpec, Read, Stream
from fxfuse.ir.expr import COLUMN, Expr, apply, operand, operands_in, substitute, walk, where
from fxfuse.passes.lower.reader import Argument, Lowered, operand_dtype
from fxfuse.patterns.columns import broadcast, moved_from, origins, width
from fxfuse.patterns.nodes import arguments, dtype, first_input, memory_order, rank, shape, value
from fxfuse.patterns.pointwise import is_pointwise, operands_of, translate
from fxfuse.patterns.rotary import Heads, keeps_head_axis


def lower_heads(heads: Heads) -> Lowered:
    order = tuple(memory_order(value(heads.root)))
    if heads.join is None:
        formula, tensors = head_formula(heads)
        return Lowered(HeadsSpec(formula, order), tensors, [heads.root])
    streams, tensors = [], []
    for stream in arguments(heads.join)["tensors"]:
        formula, own = _formula(reader := _HeadReader(heads, stream))
        shared = [i for i, each in enumerate(own) if each.is_shared and _varies(each, reader.axis)]
        streams.append(Stream(formula, tuple(shared)))
        tensors += own
    return Lowered(JoinedHeadsSpec(tuple(streams), reader.axis - len(order), order), tensors, [heads.root])


def _varies(tensor: Argument, axis: int) -> bool:
    """Returns whether the tensor has a size other than 1 along this leading axis of the result."""
    order = tensor.order or ()
    leading = ((1,) * len(order) + shape(tensor.node)[: -tensor.tail])[1 - len(order) :]
    return bool(leading[order[axis]] != 1)


def head_formula(heads: Heads) -> tuple[HeadFormula, list[Argument]]:
    return _formula(_HeadReader(heads))


def _formula(reader: _HeadReader) -> tuple[HeadFormula, list[Argument]]:
    heads, root = reader.heads, reader.heads.root
    formula = reader.read(_View(root, _identity(root), tuple(range(rank(root))), is_shared=heads.join is not None))
    used = {index: reader.reads[index] for index in operands_in(formula)}
    # If an earlier kernel computes `heads.source`, that node has been replaced by now, so look for it by shape.
    leading, loaded = Counter(shape(reader.stream or root)[:-1]), [t for t, _ in reader.reads if not t.is_shared]
    wholes = [tensor for tensor in loaded if Counter(shape(tensor.node)[: -tensor.tail]) == leading]
    whole = next((tensor for tensor in loaded if tensor.node is (heads.source or root)), None) or wholes[0]
    tensors = list(dict.fromkeys([whole, *(tensor for tensor, _ in used.values())]))
    reads: list[Read] = []
    renumbered = {}
    for index, (tensor, read) in used.items():
        read_dtype = operand_dtype(tensor.node)
        renumbered[operand(index, read_dtype)] = operand(len(reads), read_dtype)
        reads.append(replace(read, tensor=tensors.index(tensor)))
    dtypes = tuple(operand_dtype(tensor.node) for tensor in tensors)
    return HeadFormula(substitute(formula, renumbered), tuple(reads), dtypes, width(root, 1), dtype(root)), tensors


def _identity(root: Node) -> tuple[tuple[int, int], ...]:
    return tuple((column, column) for column in range(width(root, 1)))


@dataclass(frozen=True)
class _View:
    """A node as the head's result reads it. `columns` holds pairs of (result column, column of this node)."""

    node: Node
    columns: tuple[tuple[int, int], ...]
    order: tuple[int, ...]
    tail: int = 1
    is_shared: bool = False  # it is read after the join of several streams


class _HeadReader:
    """Reads the ops of `heads`, and of those before its join only the ones that lead to the input `stream`."""

    def __init__(self, heads: Heads, stream: Node | None = None) -> None:
        self.heads, self.stream = heads, stream
        self.axis = 0  # of the result, along which the streams are joined
        self.reads: list[tuple[Argument, Read]] = []
        self.read = functools.cache(self._read)

    def _read(self, view: _View) -> Expr:
        node = view.node
        if node not in self.heads.nodes:
            return self._load(view)
        if node is self.heads.join and self.stream is not None:
            self.axis = view.order.index(arguments(node)["dim"] % rank(node))
            return self.read(replace(view, node=self.stream, is_shared=False))
        if moved := moved_from(node, view.tail):
            places = origins(node, view.tail)
            pieces: dict[Node, dict[int, int]] = defaultdict(dict)
            for column, own in view.columns:
                pieces[places[own][0]][column] = places[own][1]
            for source in (source for source in moved[0] if source not in pieces and width(source, moved[1])):
                self.read(replace(view, node=source, columns=((0, 0),), tail=moved[1]))  # it may give the shape
            views = (replace(view, node=s, columns=(*c.items(),), tail=moved[1]) for s, c in pieces.items())
            return _select([(dict(each.columns), self.read(each)) for each in views])
        if keeps_head_axis(node, view.tail):
            axes = arguments(node)["dims"]
            return self.read(replace(view, node=first_input(node), order=tuple(axes[axis] for axis in view.order)))
        if is_pointwise(node):
            return translate(node, lambda source: self.read(_broadcast(view, source)), dtype(self.heads.root))
        return self._over_whole_head(view)

    def _over_whole_head(self, view: _View) -> Expr:
        """Translates a norm. Its sums read all columns in their original order, even if its result is rearranged."""
        inputs = {source: Expr("variable", name=source.name) for source in operands_of(view.node)}
        formula = translate(view.node, inputs.__getitem__, dtype(self.heads.root))

        def seen_from(place: _View) -> dict[Expr, Expr]:
            return {variable: self.read(_broadcast(place, source)) for source, variable in inputs.items()}

        in_place = seen_from(replace(view, columns=_identity(self.heads.root)))
        sums = {expr: substitute(expr, in_place) for expr in walk([formula]) if expr.op == "row_sum"}
        return substitute(formula, sums | seen_from(view))

    def _load(self, view: _View) -> Expr:
        tensor, loads = Argument(view.node, tail=view.tail, order=view.order, is_shared=view.is_shared), []
        for columns, read in _as_reads(dict(view.columns)):
            if (tensor, read) not in self.reads:
                self.reads.append((tensor, read))
            loads.append((columns, operand(self.reads.index((tensor, read)), operand_dtype(view.node))))
        return _select(loads)


def _broadcast(view: _View, source: Node) -> _View:
    theirs = broadcast(source, view.node, view.tail)
    return replace(view, node=source, columns=tuple((column, theirs[own]) for column, own in view.columns))


def _as_reads(columns: Mapping[int, int]) -> Iterator[tuple[Mapping[int, int], Read]]:
    """Covers `columns` with strided reads: one if possible, else one for each parity, else one for each run."""
    if read := _single_read(columns):
        yield columns, read
        return
    halves = [{c: own for c, own in columns.items() if c % 2 == parity} for parity in (0, 1)]
    if not all(half and _single_read(half) for half in halves):
        pairs = list(columns.items())
        run = next(count for count in range(len(pairs), 0, -1) if _single_read(dict(pairs[:count])))
        halves = [dict(pairs[:run]), dict(pairs[run:])]
    for half in halves:
        yield from _as_reads(half)


def _single_read(columns: Mapping[int, int]) -> Read | None:
    first, last = min(columns), max(columns)
    for repeat in (1, 2):
        apart = last // repeat - first // repeat
        step = (columns[last] - columns[first]) // apart if apart else 0
        offset = columns[first] - first // repeat * step
        if all(column // repeat * step + offset == own for column, own in columns.items()):
            return Read(0, first, last + 1, step, offset, repeat)
    return None


def _select(pieces: list[tuple[Mapping[int, int], Expr]]) -> Expr:
    """Returns an expression that selects each piece's value in that piece's columns."""
    (columns, expr), *others = sorted(pieces, key=lambda piece: min(piece[0]))
    if not others:
        return expr
    return where(_condition(set(columns), {column for theirs, _ in others for column in theirs}), expr, _select(others))


def _condition(inside: set[int], outside: set[int]) -> Expr:
    """Returns a condition on `COLUMN` that is true for the columns `inside` and false for those `outside`."""
    parity = min(inside) % 2
    if max(inside) < min(outside):
        return max(inside) >= COLUMN
    if all(column % 2 == parity for column in inside) and all(column % 2 != parity for column in outside):
        return apply("eq", COLUMN - apply("floor", COLUMN * 0.5) * 2.0, parity)
    first = min(inside)
    end = min((column for column in outside if column > first), default=max(inside) + 1)
    run, rest = (first <= COLUMN) & (end > COLUMN), {column for column in inside if column > end}
    return run | _condition(rest, outside) if rest else run
