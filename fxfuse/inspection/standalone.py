"""Writes a generated kernel as a script that needs only torch and Triton."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fxfuse.codegen.arguments import Constant
from fxfuse.codegen.attention.spec import Span
from fxfuse.codegen.kernel import Call
from fxfuse.codegen.tiles import Tile
from fxfuse.compat import __version__
from fxfuse.inspection.templating import template
from fxfuse.reports.text import escaped


@dataclass(frozen=True)
class Case:
    """One launch: its grid, and the source text of each argument."""

    programs: int
    arguments: dict[str, str]


def as_script(launches: Sequence[tuple[Call, Tile]], served: str) -> str:
    """Returns a script for `launches` of one kernel. `served` names its modules, and is the only user text in it."""
    tuples: dict[str, tuple[str, ...]] = {}
    cases = [
        Case(
            call.programs(tile), {name: _code(name, value, call, tuples) for name, value in call.keywords(tile).items()}
        )
        for call, tile in launches
    ]
    source, script = launches[0][0].source, template("kernel.py.jinja")
    return script.render(source=source, cases=cases, tuples=tuples, served=escaped(served), version=__version__)


def _code(name: str, value: Any, call: Call, tuples: dict[str, tuple[str, ...]]) -> str:
    """Returns Python source that rebuilds an argument, and records the fields of each named tuple in `tuples`."""
    if isinstance(value, Tensor):
        name = next((f"output {i}" for i, output in enumerate(call.outputs) if output is value), name)
        return f"tensor({name!r}, {tuple(value.shape)}, {value.stride()}, {value.dtype}{_indices(name, value, call)})"
    if fields := getattr(value, "_fields", None):
        tuples[type(value).__name__] = fields
        names = [name if field == "pointer" else f"{name}.{field}" for field in fields]
        items = (_code(*pair, call, tuples) for pair in zip(names, value, strict=True))
        return f"{type(value).__name__}({', '.join(items)})"
    if isinstance(value, tuple):
        return f"({''.join(_code(f'{name}[{i}]', each, call, tuples) + ', ' for i, each in enumerate(value))})"
    return f"tl.constexpr({value})" if isinstance(value, Constant) else repr(value)


def _indices(name: str, tensor: Tensor, call: Call) -> str:
    """Returns source for valid values of an index tensor, since random ones would be out of bounds, or else ""."""
    if name == "spans":
        return f", [0, {call.arguments['KEYS']}, {Span.SOLID.value}]"
    if name == "order.ends":  # runs of equal length
        pairs, experts = len(call.arguments["order"].pairs), len(tensor) - 1
        return f", [min(run + 1, {experts}) * {pairs} // {experts} for run in range({experts + 1})]"
    if name == "routes.ids":
        return f", [pair % {call.arguments['routes'].experts} for pair in range({len(tensor)})]"
    return f", range({len(tensor)})" if name.endswith(("positions", "order", "order.pairs")) else ""
