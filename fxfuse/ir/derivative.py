"""Reverse-mode differentiation of `Expr`s. Step functions pass no gradient, and `row_max` has no derivative."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable

from fxfuse.ir.expr import PRIMITIVES, WIDTH, Expr, number, operands_in, row_sum, substitute, walk


@functools.cache  # each forward pass without Inductor asks again
def differentiable_operands(*roots: Expr) -> list[int]:
    """Returns the operands to which autograd gives a gradient, even of zero. One that is only compared gets None."""
    comparisons = {expr: number(0.0) for expr in walk(roots) if expr.args and PRIMITIVES[expr.op].boolean}
    return operands_in(*(substitute(root, comparisons) for root in roots))


def gradients(
    seeds: Iterable[tuple[Expr, Expr]],
    variables: Collection[Expr],
    row_seeds: Iterable[tuple[Expr, Expr]] = (),
    by_row: Collection[Expr] = (),
) -> dict[Expr, Expr]:
    """Returns the gradient of each of `variables` that the seeds depend on, as an expression.

    A seed pairs an output with its incoming gradient, which has one element per column, or for `row_seeds` one per row.
    `by_row` lists the variables that have one element per row. Every result has one element per column, so the caller
    must sum the gradient of a broadcast variable.
    """
    seeds, row_seeds = list(seeds), list(row_seeds)
    steps = walk(value for value, _ in (*seeds, *row_seeds))
    varying, narrow, statistics = set(variables), {WIDTH, *by_row}, set[Expr]()
    for expr in steps:
        if not varying.isdisjoint(expr.args) and PRIMITIVES[expr.op].derivative is not None:
            varying.add(expr)
        if expr.op in ("constant", "row_sum") or (expr.args and narrow.issuperset(expr.args)):
            narrow.add(expr)
            statistics.update([expr] if expr.op == "row_sum" or not statistics.isdisjoint(expr.args) else [])

    # A statistic is a per-row value derived from a row sum. Its gradient is summed once, after all terms are known.
    terms: dict[tuple[Expr, bool], Expr] = {}

    def add(expr: Expr, term: Expr, has_columns: bool) -> None:
        if expr in varying:
            if not has_columns and expr not in statistics:
                term, has_columns = term / WIDTH, True
            key = expr, has_columns
            terms[key] = terms[key] + term if key in terms else term

    for has_columns, given in ((True, seeds), (False, row_seeds)):
        for value, gradient in given:
            add(value, gradient, has_columns)
    for expr in reversed(steps):
        if expr in statistics and (expr, True) in terms:
            add(expr, row_sum(terms[expr, True]), False)
        if expr not in variables and (g := terms.get((expr, expr not in statistics))) is not None:
            derivative = PRIMITIVES[expr.op].derivative
            assert derivative is not None
            for arg, term in zip(expr.args, derivative(g, expr, *expr.args), strict=True):
                add(arg, term, expr.op == "row_sum" or expr not in statistics)
    return {variable: terms[variable, True] for variable in variables if (variable, True) in terms}
