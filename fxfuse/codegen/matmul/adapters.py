"""A matmul's low-rank adapters, in both directions.

With `h = (x * mask) @ down.T * scale`, an epilogue adds `h @ up.T` to its product. Given that sum's gradient `g`, and
`d = g @ up * scale`, the gradients are `g.T @ h` for up, `d.T @ (x * mask)` for down, and `d @ down * mask` for x.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fxfuse.codegen.kernel import Run, Spec, T
from fxfuse.codegen.matmul.low_rank_spec import LowRankProduct, LowRankSpec, LowRankTensors
from fxfuse.codegen.matmul.spec import MatmulSpec
from fxfuse.codegen.row.spec import Factor, Operand, Output, RowSpec
from fxfuse.ir.expr import add_product, operand, where
from fxfuse.private import hint


def down_product(base: torch.dtype, own: torch.dtype, constant: float, *, masked: bool, scaled: bool) -> LowRankProduct:
    """Returns the down product of an adapter that computes in `own`. In fp16 its scaled result could overflow."""
    stored = own if own == torch.bfloat16 else torch.float32
    return LowRankProduct(stored, stored != base, constant, masked, scaled)


def after_downs(
    run: Callable[[Spec, list[T]], list[T]], spec: MatmulSpec, tensors: Sequence[T]
) -> tuple[MatmulSpec, list[T]]:
    """Computes all down products in one launch, and returns the spec and tensors of the remaining matmul."""
    tensors = list(tensors)
    if not spec.adapters:
        return spec, tensors
    named, places = spec.split(tensors), spec.split(range(len(tensors))).downs
    downs = LowRankSpec(spec.dtype, tuple(each.down for each in spec.adapters), spec.prologue)
    results = run(downs, [*(tensor for own in named.downs for tensor in own.flat()), *named.prologue[1:]])
    for own, result in zip(places, results, strict=True):
        tensors[own.weight] = result
    return replace(spec, adapters=()), replace(spec.split(tensors), downs=[]).flat()


def with_constant_scales(spec: MatmulSpec, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Moves each scale that needs a gradient into its down weight, so that autograd gives it one."""
    tensors = list(tensors)
    for own in spec.split(range(len(tensors))).downs:
        if own.scale is not None and (scale := tensors[own.scale]).requires_grad:
            tensors[own.weight] = tensors[own.weight].float() * scale.reshape(())
            tensors[own.scale] = torch.ones_like(scale)
    return tensors


@dataclass(frozen=True)
class Term:
    """`d @ down * mask`: what an adapter adds to its input's gradient."""

    d: Tensor
    down: Tensor
    mask: Tensor | None
    split: bool


def adding(epilogue: RowSpec, terms: Sequence[Term]) -> tuple[RowSpec, list[Tensor]]:
    """Returns an epilogue that also adds `terms` to its only output, and the tensors of its new operands."""
    (output,) = epilogue.outputs
    operands, value, tensors = list(epilogue.operands), output.value, list[Tensor]()
    for term in terms:
        left, right, mask = len(operands), len(operands) + 1, len(operands) + 2
        operands += Factor.pair(term.d.dtype, term.down.dtype)
        tensors += [term.d, term.down.mT]
        added = add_product(value, operand(left), operand(right), split=term.split)
        value = added if term.mask is None else where(operand(mask, torch.bool), added, value)
        if term.mask is not None:
            operands.append(Operand(torch.bool))
            tensors.append(term.mask)
    return RowSpec(tuple(operands), (Output(value, output.dtype),)), tensors


class Adapters:
    """The backward plan of a matmul's adapters. It lives as long as the autograd node, so holds no tensor.

    An adapter is known by the index of its down weight. Its up weight is the next tensor.
    """

    def __init__(self, run: Run, spec: MatmulSpec, tensors: Sequence[Tensor], wanted: Sequence[int]) -> None:
        self.run, self.dtype, self.wanted = run, spec.dtype, wanted
        pairs = zip(spec.adapters, spec.split(range(len(tensors))).downs, strict=True)
        self.live = {
            own.weight: (adapter.down, own)
            for adapter, own in pairs
            if any(place in wanted for place in (own.x, own.weight, own.weight + 1))
        }
        # A gradient is stored in its weight's dtype and layout, or autograd would copy it.
        self.layouts = {
            place: (tensors[place].dtype, hint(tensors[place].stride(1)) != 1)
            for down in self.live
            for place in (down, down + 1)
        }

    def kept(self, tensors: Sequence[Tensor], after: Sequence[Tensor]) -> dict[Any, Tensor]:
        """Returns the tensors to save. In `after`, each down product has replaced its weight."""
        kept: dict[Any, Tensor] = {}
        for down, (_, own) in self.live.items():
            places = [down + 1, own.mask, own.scale] if down in self.wanted or own.x in self.wanted else []
            places += [own.x] * (down in self.wanted) + [down] * (own.x in self.wanted)
            kept |= {place: tensors[place] for place in places if place is not None}
            kept |= {(down, "product"): after[down]} if down + 1 in self.wanted else {}
        return kept

    def backward(
        self, kept: Mapping[Any, Tensor], given: Mapping[int, Tensor]
    ) -> tuple[dict[int, Tensor], dict[int, list[Term]]]:
        """Returns the weights' gradients, and the terms of each input's gradient, in at most two launches."""
        through: dict[int, tuple[LowRankProduct, LowRankTensors[Tensor]]] = {}
        for down, g in given.items():
            product, own = self.live[down]
            if down in self.wanted or own.x in self.wanted:
                scale = kept.get(own.scale)
                through[down] = replace(product, masked=False), LowRankTensors(g, kept[down + 1].mT, scale=scale)
        ds = self._multiply(through, over_rows=False)

        of_weights: dict[int, tuple[LowRankProduct, LowRankTensors[Tensor]]] = {}
        terms: dict[int, list[Term]] = {}
        for down, g in given.items():
            product, own = self.live[down]
            if down + 1 in self.wanted:
                dtype, input_major = self.layouts[down + 1]
                up = LowRankProduct(dtype, product.split, transposed=input_major)
                of_weights[down + 1] = up, LowRankTensors(g, kept[down, "product"])
            if down in self.wanted:
                dtype, input_major = self.layouts[down]
                of_down = LowRankProduct(dtype, product.split, masked=product.masked, transposed=not input_major)
                of_weights[down] = of_down, LowRankTensors(kept[own.x], ds[down], kept.get(own.mask))
            if own.x in self.wanted:
                terms.setdefault(own.x, []).append(Term(ds[down], kept[down], kept.get(own.mask), product.split))
        found = self._multiply(of_weights, over_rows=True)
        return {place: each.mT if self.layouts[place][1] else each for place, each in found.items()}, terms

    def _multiply(
        self, products: Mapping[int, tuple[LowRankProduct, LowRankTensors[Tensor]]], *, over_rows: bool
    ) -> dict[int, Tensor]:
        if not products:
            return {}
        spec = LowRankSpec(self.dtype, tuple(product for product, _ in products.values()), over_rows=over_rows)
        results = self.run(spec, [tensor for _, own in products.values() for tensor in own.flat()])
        return dict(zip(products, results, strict=True))
