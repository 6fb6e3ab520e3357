"""Fills a skeleton in from a spec. No text of the user's reaches the source: a spec holds numbers and dtypes only."""

from __future__ import annotations

import functools
import hashlib
import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

import jinja2

from fxfuse.ir.expr import (
    COLUMN,
    FLOAT32,
    IN_ROW,
    IN_SPAN,
    PRIMITIVES,
    WIDTH,
    Expr,
    dtype_name,
    operands_in,
    substitute,
    walk,
)
from fxfuse.ir.specs import (
    AttentionGradSpec,
    AttentionSpec,
    HeadsSpec,
    KernelSpec,
    MatmulSpec,
    MergeSpec,
    RowSpec,
    Span,
)

# Where Triton takes a bare Python number as well as a block.
_TAKES_LITERALS = {"add", "sub", "mul", "div", "maximum", "minimum", "where", "lt", "le", "eq"}
_SHARED = (IN_ROW, WIDTH, COLUMN, IN_SPAN)
_UNNAMED = "KERNEL_NAME"


@dataclass(frozen=True)
class Source:
    """A Python module that defines the kernel `name`, which ends in a hash of the text."""

    name: str
    text: str


@dataclass(frozen=True)
class Statements:
    lines: list[str]
    results: list[str]


@functools.cache
def generate(spec: KernelSpec) -> Source:
    helpers = {expr.op for expr in walk(_formulas(spec))}
    text = _skeletons().get_template(f"{spec.skeleton}.jinja").render(spec=spec, helpers=helpers, kernel=_UNNAMED)
    name = f"{spec.skeleton}_{hashlib.sha256(text.encode()).hexdigest()[:10]}"
    return Source(name, text.replace(_UNNAMED, name).strip() + "\n")


def statements(roots: Sequence[Expr], prefix: str) -> Statements:
    """One assignment for each distinct subexpression. `prefix` keeps the names of several formulas apart."""
    names: dict[Expr, str] = {}
    lines: list[str] = []
    for expr in walk(roots):
        if expr.op == "constant":
            names[expr] = f"tl.full((1, 1), {_literal(expr.value)}, tl.float32)"
        elif expr.op == "variable":
            names[expr] = expr.name if expr in _SHARED else prefix + expr.name
        else:
            bare = expr.op in _TAKES_LITERALS and any(arg.op != "constant" for arg in expr.args)
            args = [_literal(arg.value) if bare and _reads_as_fp32(arg) else names[arg] for arg in expr.args]
            names[expr] = f"{prefix}e{len(lines)}"
            lines.append(f"{names[expr]} = {PRIMITIVES[expr.op].triton.format(*args)}")
    return Statements(lines, [names[root] for root in roots])


def in_passes(root: Expr) -> list[Expr]:
    """For a kernel that sees a row piece by piece: the terms of each sum along it, then `root` itself.

    In these, the sums that come before are the variables `sum0`, `sum1` and so on.
    """
    sums = [expr for expr in walk([root]) if expr.op == "row_sum"]
    known = {expr: Expr("variable", name=f"sum{index}") for index, expr in enumerate(sums)}
    return [substitute(expr, known) for expr in (*(each.args[0] for each in sums), root)]


def alike_branches(spec: MatmulSpec) -> list[list[int]]:
    """The numbers of the branches, grouped by the inputs that their products read."""
    groups: dict[tuple[int, ...], list[int]] = {}
    for index, branch in enumerate(spec.branches):
        groups.setdefault((branch.summed, *(product.input for product in branch.products)), []).append(index)
    return list(groups.values())


def _literal(value: float) -> str:
    return repr(value) if math.isfinite(value) else f'float("{value}")'


def _reads_as_fp32(expr: Expr) -> bool:
    """Triton takes a subnormal literal for an fp64 one."""
    return expr.op == "constant" and not 0 < abs(expr.value) < FLOAT32.tiny


def _formulas(spec: KernelSpec) -> list[Expr]:
    if isinstance(spec, MergeSpec):
        return [spec.finish]
    if isinstance(spec, AttentionGradSpec):
        return [spec.forward.score, *spec.formulas]
    if isinstance(spec, HeadsSpec):
        return [spec.formula.value]
    if isinstance(spec, AttentionSpec):
        heads = (formula.value for formula in (spec.query, *(spec.new or ())) if formula)
        return [spec.score, spec.weight, spec.finish, *heads]
    rows = [spec] if isinstance(spec, RowSpec) else [spec.prologue, *(branch.epilogue for branch in spec.branches)]
    return [output.value for row in rows if row for output in row.outputs]


@functools.cache
def _skeletons() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("fxfuse.codegen", "skeletons"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(statements=statements, in_passes=in_passes, alike_branches=alike_branches)
    environment.globals.update(operands_in=operands_in, walk=walk, Span=Span)
    environment.filters["name"] = dtype_name
    environment.filters["block"] = lambda text, depth: textwrap.indent(text.strip(), " " * depth).lstrip()
    return environment
