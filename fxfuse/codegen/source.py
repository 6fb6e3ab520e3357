"""Fills in a skeleton, and prints formulas as Triton.

A skeleton is a file of plain Triton code, which is read as text and never imported. Its upper-case constants and its
functions whose docstring begins with "Generated" depend on the spec. No text of the user's reaches the result, since a
spec holds only numbers and dtypes.
"""

from __future__ import annotations

import ast
import functools
import hashlib
import math
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fxfuse.ir.expr import FLOAT32, PRIMITIVES, Expr, dtype_name, walk

_HEADER = "from typing import NamedTuple\n\nimport triton\nimport triton.language as tl"
# The primitives for which Triton accepts a bare Python number in place of a block.
_TAKES_LITERALS = {"add", "sub", "mul", "div", "maximum", "minimum", "where", "lt", "le", "eq"}


@dataclass(frozen=True)
class Source:
    """A Python module that needs only Triton. It defines the kernel `name`, which ends in a hash of the text."""

    name: str
    text: str


def fill(module: str, kernel: str, **generated: Any) -> Source:
    """Returns the source of the skeleton `module`'s function `kernel`, with everything that it calls.

    Each keyword names a constant and gives its value, or names a function and gives the lines of its body.
    """
    definitions = _definitions("fxfuse.codegen.primitives") | _definitions(module)
    for name, value in generated.items():
        if name.isupper():
            shown = f"tl.{dtype_name(value)}" if isinstance(value, torch.dtype) else repr(value)
            definitions[name] = f"{name} = tl.constexpr({shown})"
        else:
            definitions[name] = "\n".join([definitions[name], *indented(value)])
    needed, waiting = set(), [kernel]
    while waiting:
        needed.add(name := waiting.pop())
        waiting += _names_in(definitions[name]) & definitions.keys() - needed
    kept = {name: text for name, text in definitions.items() if name in needed}
    constants = "\n".join(kept.pop(name) for name in list(kept) if name.isupper())
    text = "\n\n\n".join([f"{_HEADER}\n\n{constants}".strip(), *kept.values()]) + "\n"
    name = f"{kernel}_{hashlib.sha256(text.encode()).hexdigest()[:10]}"
    return Source(name, text.replace(f"def {kernel}(", f"def {name}("))


def statements(roots: Sequence[Expr], variables: Mapping[str, str]) -> tuple[list[str], list[str]]:
    """Returns one line of Triton for each distinct subexpression, and the variable name of each root.

    `variables` holds the code for the variables that are not already in scope. Only those that are read get a line.
    """
    steps = walk(roots)
    read = {expr.name for expr in steps}
    loads, lines = [f"{name} = {code}" for name, code in variables.items() if name in read], list[str]()
    names: dict[Expr, str] = {}
    for expr in steps:
        if expr.op == "constant":
            names[expr] = f"tl.full((1, 1), {literal(expr.value)}, tl.float32)"
        elif expr.op == "variable":
            names[expr] = expr.name
        else:
            bare = expr.op in _TAKES_LITERALS and any(arg.op != "constant" for arg in expr.args)
            args = [literal(arg.value) if bare and _reads_as_fp32(arg) else names[arg] for arg in expr.args]
            names[expr] = f"e{len(lines)}"
            lines.append(f"{names[expr]} = {PRIMITIVES[expr.op].triton.format(*args)}")
    return loads + lines, [names[root] for root in roots]


def returning(roots: Sequence[Expr], variables: Mapping[str, str]) -> list[str]:
    """Returns the body of a Triton function that returns the values of `roots`."""
    lines, results = statements(roots, variables)
    return [*lines, f"return {', '.join(results)}"]


def load(address: str, masks: Sequence[str], dtype: torch.dtype) -> str:
    """Returns Triton code that loads a tensor of `dtype` as booleans or as fp32 numbers."""
    masking = f", {' & '.join(masks)}, 0" if masks else ""
    return as_value(f"tl.load({address}{masking})", dtype)


def as_value(block: str, dtype: torch.dtype) -> str:
    """Returns Triton code that converts a loaded block of `dtype` to booleans or to fp32 numbers."""
    return block + (" != 0" if dtype == torch.bool else ".to(tl.float32)")


def cases(selector: str, bodies: Iterable[Sequence[str]]) -> list[str]:
    """Returns an `if`/`elif` chain that runs body number `selector`, which is a `tl.constexpr`."""
    lines: list[str] = []
    for number, body in enumerate(bodies):
        lines += [f"{'elif' if number else 'if'} {selector} == {number}:", *indented(body)]
    return lines


def indented(lines: Iterable[str]) -> list[str]:
    return [textwrap.indent(line, "    ") for line in lines]


@functools.cache
def _definitions(module: str) -> dict[str, str]:
    """Returns the source of each top-level name in `module` and in the fxfuse modules that it imports from."""
    text = Path(__file__).parents[2].joinpath(*module.split(".")).with_suffix(".py").read_text()
    found: dict[str, str] = {}
    for node in ast.parse(text).body:
        if isinstance(node, ast.ImportFrom) and str(node.module).startswith("fxfuse."):
            found |= _definitions(node.module)
        elif isinstance(node, ast.Assign):
            found[ast.unparse(node.targets[0])] = ast.unparse(node)
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            first = min(each.lineno for each in (node, *node.decorator_list))
            found[node.name] = "\n".join(text.splitlines()[first - 1 : node.end_lineno])
    return found


@functools.lru_cache(1024)
def _names_in(code: str) -> set[str]:
    return {node.id for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Name)}


def literal(value: float) -> str:
    return repr(value) if math.isfinite(value) else f'float("{value}")'


def _reads_as_fp32(expr: Expr) -> bool:
    """Returns whether `expr` can be a bare literal. A subnormal cannot, because Triton would treat it as fp64."""
    return expr.op == "constant" and not 0 < abs(expr.value) < FLOAT32.tiny
