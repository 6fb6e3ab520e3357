"""Lowers the experts' products."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch.fx import Node

from fxfuse.codegen.experts.spec import ExpertsSpec, ExpertsTensors, Stack
from fxfuse.passes.group import Group
from fxfuse.passes.lower.reader import Argument, Lowered, Reader
from fxfuse.passes.lower.rows import formulas, row_of
from fxfuse.patterns.experts import Routed
from fxfuse.patterns.nodes import arguments, aten, dtype, first_input, is_op, shape, value
from fxfuse.private import hint


def lower_experts(group: Group, position: Mapping[Node, int]) -> Lowered:
    (part,) = group.parts
    products = [match for match in part.matches if isinstance(match, Routed)]
    if is_interleaved := _interleave(products[::-1]):
        products.reverse()
    first, is_interleaved = products[0], is_interleaved or _interleave(products)
    reader = Reader(part.nodes, dtype(first.root), [each.root for each in products])
    epilogue, results = formulas(reader, sorted(part.nodes, key=position.__getitem__), shape(part.root))
    # The kernel reads bytes with one tensor of scales.
    codes = [own for each in products if (own := each.quantised) and (own.quantisation.bits, len(own.scales)) == (8, 1)]
    stacks = [[own.codes, each.bias, *own.scales] for own, each in zip(codes, products, strict=False)]
    stacks = stacks or [[each.weight, each.bias] for each in products]
    if is_interleaved:
        stacks = [[node and first_input(node) for node in stacks[0]]]
    prologue, norm, _ = row_of(group.prologue, position) if group.prologue else (None, [], [])
    named = ExpertsTensors(
        norm[0] if norm else Argument(first.x),
        Argument(first.ids),
        [_stack(*stack) for stack in stacks],
        None if first.gates is None else Argument(first.gates),
        [Argument(node, is_operand=True) for node in reader.operands[len(products) :]],
        norm,
    )
    spec = ExpertsSpec(
        first.dtype,
        epilogue,
        first.repeats,
        None if first.gates is None else "weighted",
        len(stacks),
        is_interleaved,
        biased=first.bias is not None,
        scaled=bool(codes),
        prologue=prologue,
        quantisation=codes[0].quantisation if codes else None,
    )
    return Lowered(spec, named.flat(), results)


def _stack(weight: Any, bias: Node | None, scale: Node | None = None) -> Stack[Argument]:
    return Stack(Argument(weight), Argument(bias) if bias else None, Argument(scale) if scale else None)


def _interleave(products: Sequence[Routed]) -> bool:
    """Returns whether two products read the even and the odd columns of an [in, out] weight.

    Apart, each would load single elements. A quantised copy is [out, in].
    """
    if len(products) != 2 or "precision" in products[0].root.meta or hint(value(products[0].weight).stride(2)) == 1:
        return False

    def alternate(even: Node | None, odd: Node | None) -> bool:
        if not is_op(even, aten.slice) or not is_op(odd, aten.slice) or first_input(even) is not first_input(odd):
            return even is None
        forms = [(named["dim"], named["start"] or 0, named["step"]) for named in map(arguments, (even, odd))]
        return forms == [(1, 0, 2), (1, 1, 2)] and 2 * shape(odd)[1] == shape(first_input(odd))[1]

    return alternate(*(each.weight for each in products)) and alternate(*(each.bias for each in products))
