"""FP8 training: a matmul's forward product and both backward products run in FP8, as an `FP8Recipe` says.

Delayed scaling adds no side effects to the graph. Each product takes one more tensor, with the amaxes from the history
of its input, weight and gradient, and returns this step's amaxes as the gradient of that tensor.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxfuse.codegen.autograd import differentiate
from fxfuse.codegen.kernel import Run, kernel_for, needs_gradients
from fxfuse.codegen.matmul.adapters import Term, adding, with_constant_scales
from fxfuse.codegen.matmul.backward import Factors, Products, after_norm, forward, plain_product
from fxfuse.codegen.matmul.scaled import Scaled, rescaled
from fxfuse.codegen.matmul.spec import MatmulSpec
from fxfuse.codegen.matmul.vendor import as_matrix
from fxfuse.codegen.row.spec import Operand, Output, RowSpec
from fxfuse.ir.expr import FLOAT32, operand
from fxfuse.ir.limits import FP8
from fxfuse.ir.recipe import FP8Recipe

_INPUT, _WEIGHT, _GRADIENT = range(3)


def matmul(run: Run, spec: MatmulSpec, tensors: Sequence[Tensor], recipe: FP8Recipe) -> list[Tensor]:
    """Runs `spec` in FP8 under autograd. With delayed scaling, `tensors` ends with the amaxes of each product."""
    count = len(tensors) - sum(len(branch.products) for branch in spec.branches) * (recipe.scaling == "delayed")
    tensors, amaxes = tensors[:count], tensors[count:]
    trains = needs_gradients(tensors)
    if not (trains or recipe.in_eval) or tensors[0].numel() == 0:
        return kernel_for(spec).differentiable(run, tensors)
    spec, tensors = after_norm(run, spec, with_constant_scales(spec, tensors))
    multiplier = functools.partial(_Fp8Products, recipe, len(tensors))
    amaxes = amaxes if trains else [each.detach() for each in amaxes]
    return differentiate(functools.partial(forward, run, spec, multiplier), [*tensors, *amaxes])


class _Fp8Products(Products):
    """Products in FP8. Hopper needs both factors contiguous along K, so backward uses transposed copies."""

    def __init__(self, recipe: FP8Recipe, count: int, *args: Any) -> None:
        super().__init__(*args)
        self.recipe, self.count = recipe, count
        self.history = {each: count + i for i, each in enumerate(self.linears)} if recipe.scaling == "delayed" else {}

    def forward(self, spec: MatmulSpec, tensors: Sequence[Tensor]) -> tuple[list[Tensor], dict[Any, Tensor]]:
        factors: dict[int, Scaled] = {}
        kept: dict[Any, Tensor] = {}
        for each in self.linears:
            if known := self.history.get(each):
                kept[known] = tensors[known]
            for role, place, other in ((_INPUT, each.x, each.weight), (_WEIGHT, each.weight, each.x)):
                if place not in factors:
                    amax = tensors[known][role] if known else None
                    if amax is not None and role == _WEIGHT:
                        amax = _unless_outdated(amax, tensors[place])
                    factors[place] = self._cast(tensors[place], FP8[0], amax)
                    kept |= {(place, "amax"): _amax(tensors[place])} if known in self.wanted else {}
                if other in self.wanted and place not in kept:
                    kept[place], kept[place, "scale"] = _transposed(factors[place].values), factors[place].scale
        return self.run(*rescaled(spec, [factors.get(i, t) for i, t in enumerate(tensors[: self.count])])), kept

    def backward(
        self, kept: Mapping[Any, Tensor], given: Mapping[Factors, Tensor], terms: Mapping[int, Sequence[Term]]
    ) -> dict[int, Tensor]:
        found: dict[int, Tensor] = {}
        for each, gradient in given.items():
            known = self.history.get(each)
            g = self._cast(gradient, FP8[self.recipe.format == "HYBRID"], kept[known][_GRADIENT] if known else None)
            if each.x in self.wanted:  # each product has its own scales, so siblings add up in the epilogue
                weight = Scaled(kept[each.weight], kept[each.weight, "scale"])
                found[each.x] = self._product(g, weight, found.get(each.x))
            if each.weight in self.wanted:
                factors = [Scaled(_transposed(g.values), g.scale), Scaled(kept[each.x], kept[each.x, "scale"])]
                first, second = factors[::-1] if each.input_major else factors
                product = self._product(first, second, any_depth=True)
                found[each.weight] = product.mT if each.input_major else product
            if known and known in self.wanted:
                found[known] = torch.stack([kept[each.x, "amax"], kept[each.weight, "amax"], _amax(gradient)])
        for x, own in terms.items():
            total, operands = adding(plain_product(self.dtype, self.dtype).branches[0].epilogue, own)
            (found[x],) = self.run(total, [found[x], *operands])
        return found

    def _product(self, x: Scaled, weight: Scaled, addend: Tensor | None = None, *, any_depth: bool = False) -> Tensor:
        spec = replace(plain_product(self.dtype, self.dtype), any_depth=any_depth)
        if addend is not None:
            adding = RowSpec((Operand(self.dtype),) * 2, (Output(operand(0) + operand(1), self.dtype),))
            spec = replace(spec, branches=(replace(spec.branches[0], epilogue=adding),))
        return self.run(*rescaled(spec, [x, weight, addend]))[0]

    def _cast(self, tensor: Tensor, dtype: torch.dtype, known: Tensor | None) -> Scaled:
        """Quantises to FP8. Outliers saturate, and an infinity becomes NaN so that a loss scaler sees the overflow."""
        largest, x = torch.finfo(dtype).max, tensor.float()
        is_finite = x.abs() < math.inf
        amax = torch.where(is_finite, x.abs(), 0.0).amax()
        amax = amax if known is None else torch.where(known > 0, known, amax)  # a first step has no history
        scale = (amax * (2.0**self.recipe.margin / largest)).clamp(min=FLOAT32.tiny)
        values = torch.where(is_finite, (x / scale).clamp(-largest, largest), math.nan)
        return Scaled(values.to(dtype).contiguous(), scale)


def _unless_outdated(known: Tensor, weight: Tensor) -> Tensor:
    """Returns the amax `known`, or 0 (no history) if the weight has changed so much that it would clip or underflow."""
    own = _amax(weight)
    return torch.where((own <= 2 * known) & (own >= known / 256), known, 0.0)


def _amax(tensor: Tensor) -> Tensor:
    return tensor.abs().amax().float()


def _transposed(tensor: Tensor) -> Tensor:
    """Returns a transposed copy whose rows are zero-padded to a multiple of 16, as cuBLAS and 16-byte loads need."""
    columns = as_matrix(tensor).view(torch.uint8).mT
    return F.pad(columns, (0, -columns.shape[1] % 16)).contiguous().view(tensor.dtype)
