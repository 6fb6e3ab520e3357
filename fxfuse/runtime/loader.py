"""Turns generated source into a Triton kernel."""

from __future__ import annotations

import functools
import linecache
import threading
from typing import Any

from fxfuse.codegen.arguments import Constant, map_arguments
from fxfuse.codegen.kernel import Call
from fxfuse.codegen.source import Source
from fxfuse.codegen.tiles import Tile

# The interpreter patches `triton.language` while it runs, and the compiler reads it.
TRITON_LOCK = threading.RLock()


@functools.cache
def load(source: Source) -> Any:
    filename = f"<fxfuse {source.name}>"
    # Triton reads a kernel's text through `inspect`. An entry with no mtime is never evicted as stale.
    linecache.cache[filename] = (len(source.text), None, source.text.splitlines(keepends=True), filename)
    namespace: dict[str, Any] = {"__name__": f"fxfuse_{source.name}"}
    exec(compile(source.text, filename, "exec", dont_inherit=True), namespace)
    return namespace[source.name]


def keywords_for(call: Call, tile: Tile, capability: int = 0) -> dict[str, Any]:
    """Returns the launch's keyword arguments, with each constant wrapped in `tl.constexpr`."""
    import triton.language as tl

    return map_arguments(call.keywords(tile, capability), Constant, lambda number: tl.constexpr(int(number)))
