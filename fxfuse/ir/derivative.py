"""The gradients of `Expr`s, as `Expr`s. Only the primitives have rules, so any chain of them has a backward pass."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable

from fxfuse.ir.expr import WIDTH, Expr, apply, number, row_sum, walk, where


def _unless_zero(g: Expr, term: Expr) -> Expr:
    """A slope may be infinite in a branch that was not taken."""
    return where(apply("eq", g, 0.0), 0.0, term)


def _extreme(g: Expr, y: Expr, first_wins: Expr) -> list[Expr]:
    first = where(first_wins, g, where(apply("eq", *y.args), g * y.value, 0.0) if y.value else 0.0)
    return [first, g - first]


# From the gradient `g` of the result `y`, and the arguments, the gradient of each argument.
_RULES: dict[str, Callable[..., list[Expr]]] = {
    "add": lambda g, y, a, b: [g, g],
    "sub": lambda g, y, a, b: [g, -g],
    "mul": lambda g, y, a, b: [g * b, g * a],
    "div": lambda g, y, a, b: [
        g / b if b.op == "constant" or b == WIDTH else _unless_zero(g, g / b),
        _unless_zero(g, -g * y / b),
    ],
    "abs": lambda g, y, x: [g * (number(x > 0.0) - (x < 0.0))],
    "exp": lambda g, y, x: [_unless_zero(g, g * y)],
    "expm1": lambda g, y, x: [_unless_zero(g, g * (y + 1.0))],
    "log": lambda g, y, x: [_unless_zero(g, g / x)],
    "log1p": lambda g, y, x: [_unless_zero(g, g / (x + 1.0))],
    "sqrt": lambda g, y, x: [_unless_zero(g, g * 0.5 / y)],
    "rsqrt": lambda g, y, x: [_unless_zero(g, g * y * y * y * -0.5)],
    "erf": lambda g, y, x: [g * apply("exp", -x * x) * (2 / math.sqrt(math.pi))],
    "sin": lambda g, y, x: [g * apply("cos", x)],
    "cos": lambda g, y, x: [-g * apply("sin", x)],
    "sigmoid": lambda g, y, x: [g * (y * (1.0 - y))],
    "tanh": lambda g, y, x: [g * (1.0 - y * y)],
    "maximum": lambda g, y, a, b: _extreme(g, y, ~(a <= b)),
    "minimum": lambda g, y, a, b: _extreme(g, y, ~(a >= b)),
    "where": lambda g, y, condition, a, b: [g, where(condition, g, 0.0), where(condition, 0.0, g)],
    **dict.fromkeys(("float16", "bfloat16"), lambda g, y, x: [apply(y.op, g)]),  # a gradient has its tensor's dtype
    "row_sum": lambda g, y, x, inside: [g, g],
}
_STEPS = ("floor", "number", "uniform")  # constant between their jumps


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
        if not expr.boolean and expr.op not in _STEPS and not varying.isdisjoint(expr.args):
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
            for arg, term in zip(expr.args, _RULES[expr.op](g, expr, *expr.args), strict=True):
                add(arg, term, expr.op == "row_sum" or expr not in statistics)
    return {variable: terms[variable, True] for variable in variables if (variable, True) in terms}
