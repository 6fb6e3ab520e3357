"""A hash of fxfuse's own code, for the names of its ops.

Inductor's caches know an op by name alone, and keep what its shape function, its decomposition and its backward pass
gave. So a name must change whenever the code behind it may have.
"""

from __future__ import annotations

import functools
import hashlib
from pathlib import Path

PACKAGE = Path(__file__).parents[1]


@functools.cache
def fingerprint(folder: Path = PACKAGE) -> str:
    files = sorted(folder.rglob("*.py"))
    return hashlib.sha256(b"\0".join(file.read_bytes() for file in files)).hexdigest()[:12]
