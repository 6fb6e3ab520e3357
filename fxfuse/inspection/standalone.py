"""A generated kernel as a script that needs only torch and Triton."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fxfuse import __version__
from fxfuse.codegen.launch import Call
from fxfuse.codegen.tiles import Tile
from fxfuse.inspection.templating import template
from fxfuse.ir.specs import Span
from fxfuse.remarks import escaped


@dataclass(frozen=True)
class Case:
    """One launch: its grid, and the source text of each argument."""

    programs: int
    arguments: dict[str, str]


def as_script(launches: Sequence[tuple[Call, Tile]], served: str) -> str:
    """All `launches` are of one source. `served` names the modules, and is the only text of the user's."""
    cases = [
        Case(call.programs(tile), {name: _argument(name, value, call) for name, value in call.keywords(tile).items()})
        for call, tile in launches
    ]
    source = launches[0][0].source
    return template("kernel.py.jinja").render(source=source, cases=cases, served=escaped(served), version=__version__)


def _argument(name: str, value: Any, call: Call) -> str:
    if not isinstance(value, Tensor):
        return repr(value)
    made = f"tensor({tuple(value.shape)}, {value.stride()}, {value.dtype}"
    # These two are indices, so random values would reach outside the tensors.
    if name == "spans":
        return f"{made}, [0, {call.arguments['KEYS']}, {Span.SOLID.value}])"
    return f"{made}, range({len(value)}))" if name == "positions" else f"{made})"
