"""`ROUTED`, the one spelling of a product in which each row selects its weight from a stack, and its PyTorch ops.

Experts' numbers come as `ids` of shape [tokens, choices]. A *pair* is one element of it: a token and one of its
experts. Tensors with a row for each pair list them in that order. A pair whose id selects no expert gives zeros.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor


def routed(
    x: Tensor, ids: Tensor, weight: Tensor, bias: Tensor | None, gates: Tensor | None, repeats: bool, dtype: torch.dtype
) -> Tensor:
    """Returns `x[pair] @ weight[id].T + bias[id]` in `dtype`, for each pair. `weight` is [experts, out, in].

    With `repeats`, x has one row for each token, along any leading axes. With `gates`, which have the shape of `ids`,
    the result is each token's weighted sum over its pairs.
    """
    rows = PRODUCT(x.flatten(0, -2), ids, weight, repeats, dtype)
    rows = rows if bias is None else (rows + by_pair(bias, ids)).to(dtype)
    return rows if gates is None else weighted_sum(rows, gates)


def by_pair(table: Tensor, ids: Tensor) -> Tensor:
    """Returns each pair's row of a table that has one for each expert."""
    ids, count = ids.flatten(), table.shape[0]
    return torch.where(((ids >= 0) & (ids < count))[:, None], table[ids.clamp(0, count - 1)], 0)


def weighted_sum(rows: Tensor, gates: Tensor) -> Tensor:
    terms = rows.unflatten(0, gates.shape) * gates[..., None]
    return terms.sum(1, dtype=terms.dtype)  # the dtype keeps autocast from choosing another


def _product(x: Tensor, ids: Tensor, weight: Tensor, repeats: bool, dtype: torch.dtype) -> Tensor:
    result = _allocate_product(x, ids, weight, repeats, dtype).zero_()
    with torch.autocast(x.device.type, enabled=False):
        for expert, pairs, rows in _by_expert(x, ids, len(weight), repeats):
            result[pairs] = rows.to(dtype) @ weight[expert].to(dtype).mT
    return result


def _weight_gradient(gradient: Tensor, x: Tensor, ids: Tensor, experts: int, repeats: bool) -> Tensor:
    result = _allocate_gradient(gradient, x, ids, experts, repeats).zero_()
    with torch.autocast(x.device.type, enabled=False):
        for expert, pairs, rows in _by_expert(x, ids, experts, repeats):
            result[expert] = gradient[pairs].mT @ rows.to(gradient.dtype)
    return result


def _by_expert(x: Tensor, ids: Tensor, experts: int, repeats: bool) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Yields each chosen expert with its pairs and their rows of x. On a GPU, this waits for the ids."""
    ordered, order = ids.flatten().sort(stable=True)
    chosen, counts = ordered.unique_consecutive(return_counts=True)
    for expert, pairs in zip(chosen.tolist(), order.split(counts.tolist()), strict=False):
        if 0 <= expert < experts:
            yield expert, pairs, x[pairs // ids.shape[1] if repeats else pairs]


def _allocate_product(x: Tensor, ids: Tensor, weight: Tensor, repeats: bool, dtype: torch.dtype) -> Tensor:
    return x.new_empty((ids.numel(), weight.shape[1]), dtype=dtype)


def _allocate_gradient(gradient: Tensor, x: Tensor, ids: Tensor, experts: int, repeats: bool) -> Tensor:
    return gradient.new_empty((experts, gradient.shape[1], x.shape[1]))


def _save(ctx: Any, inputs: Any, output: Tensor) -> None:
    *tensors, ctx.repeats, ctx.dtype = inputs
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    x, ids, weight = ctx.saved_tensors
    of_x = of_weight = None
    if ctx.needs_input_grad[0]:
        of_x = PRODUCT(gradient, ids, weight.mT, False, ctx.dtype)
        of_x = of_x.unflatten(0, ids.shape).sum(1) if ctx.repeats else of_x
    if ctx.needs_input_grad[2]:
        of_weight = WEIGHT_GRADIENT(gradient, x, ids, weight.shape[0], ctx.repeats)
    return of_x, None, of_weight, None, None


_library = torch.library.Library("fxfuse", "FRAGMENT")
for _schema in (
    "routed(Tensor x, Tensor ids, Tensor weight, Tensor? bias, Tensor? gates, bool repeats, ScalarType dtype)"
    " -> Tensor",
    "routed_product(Tensor x, Tensor ids, Tensor weight, bool repeats, ScalarType dtype) -> Tensor",
    "routed_gradient(Tensor gradient, Tensor x, Tensor ids, SymInt experts, bool repeats) -> Tensor",
):
    _library.define(_schema, tags=[torch.Tag.cudagraph_unsafe])
_library.impl("routed", routed, "CompositeImplicitAutograd")
ROUTED = torch.ops.fxfuse.routed.default
PRODUCT, WEIGHT_GRADIENT = torch.ops.fxfuse.routed_product.default, torch.ops.fxfuse.routed_gradient.default
for _op, _run, _allocate in (
    (PRODUCT, _product, _allocate_product),
    (WEIGHT_GRADIENT, _weight_gradient, _allocate_gradient),
):
    _library.impl(_op, _run, "CompositeExplicitAutograd")
    torch.library.register_fake(_op, _allocate, lib=_library)
torch.library.register_autograd(PRODUCT, _backward, setup_context=_save, lib=_library)
