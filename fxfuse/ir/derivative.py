"""The gradients of `Expr`s, as `Expr`s. Only the primitives have rules, so any chain of them has a backward pass."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from fxfuse.ir.expr import PRIMITIVES, WIDTH, Expr, row_sum, walk


def gradients(
    seeds: Iterable[tuple[Expr, Expr]],
    variables: Collection[Expr],
    row_seeds: Iterable[tuple[Expr, Expr]] = (),
    by_row: Collection[Expr] = (),
) -> dict[Expr, Expr]:
    """Each seed is a formula and its gradient, which has columns. That of a row seed has one element a row.

    The results have columns, so a variable that is broadcast gets the sum of its result. One that nothing depends on
    has none. `by_row` names the variables that have no columns.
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

    # A statistic's gradient is summed along the row once, when all of its terms are known.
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
