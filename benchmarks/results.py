"""The GPU check's record: a JSON line for each case, and the table that sums them up."""

from __future__ import annotations

import dataclasses
import hashlib
import importlib.metadata
import json
import platform
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks.bench import Bench
from benchmarks.workers import Result

FORMAT = 2
_ROOT = Path(__file__).resolve().parents[1]
_STATUSES = ("passed", "failed", "not run")


def environment(bench: Bench) -> dict[str, str]:
    """A result counts only where all of this is the same, so an edit to the code makes every case due again."""
    return {
        "device": torch.cuda.get_device_name(bench.device) if bench.gpu else "cpu (interpreter)",
        "python": platform.python_version(),
        **{name: importlib.metadata.version(name) for name in ("torch", "triton", "transformers")},
        "source": fingerprint(
            "benchmarks/**/*.py", "testbed/*.py", "tests/gpu/*.py", "fxfuse/**/*.py", "fxfuse/**/*.jinja"
        ),
    }


def fingerprint(*patterns: str) -> str:
    files = sorted(file for pattern in patterns for file in _ROOT.glob(pattern))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]


def read(path: Path) -> Iterator[dict[str, Any]]:
    """The records of this format, in any environment."""
    for line in path.read_text(errors="replace").splitlines():
        try:
            record = json.loads(line)
        except json.JSONDecodeError:  # a run was killed as it wrote
            continue
        if isinstance(record, dict) and record.get("format") == FORMAT:
            yield record


class Results:
    def __init__(self, path: Path, environment: dict[str, str]) -> None:
        self._path, self._stamp = path, {"format": FORMAT, "environment": environment}
        path.touch()
        self._latest = {(r["part"], r["case"]): r for r in read(path) if r.get("environment") == environment}
        if path.read_bytes()[-1:] not in b"\n":
            self._append("")

    def add(self, part: str, result: Result) -> None:
        self._latest[part, result.case] = record = {"part": part, **dataclasses.asdict(result), **self._stamp}
        self._append(json.dumps(record))

    def _append(self, line: str) -> None:
        with self._path.open("a") as file:
            file.write(line + "\n")

    def of(self, parts: Sequence[str] | None = None, status: str | None = None) -> list[dict[str, Any]]:
        records = (r for r in self._latest.values() if parts is None or r["part"] in parts)
        return [record for record in records if status in (None, record["status"])]

    def table(self, parts: Sequence[str]) -> Iterator[str]:
        for record in self.of(parts, "failed")[:20]:
            yield f"FAILED {record['case']}: {' '.join(record['reason'].split())[:240]}"
        yield f"{'part':32}" + "".join(f"{status:>9}" for status in _STATUSES)
        for part in parts:
            counts = Counter(record["status"] for record in self.of([part]))
            yield f"{part:32}" + "".join(f"{counts[status]:9}" for status in _STATUSES)
