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
from benchmarks.timings import OURS, RIVALS
from benchmarks.workers import Result

FORMAT = 1
_ROOT = Path(__file__).resolve().parents[1]
_STATUSES = ("passed", "failed", "not run")


def environment(bench: Bench) -> dict[str, str]:
    """A result counts only where all of this is the same, so an edit to the code makes every case due again."""
    files = sorted([*_ROOT.glob("benchmarks/*.py"), *_ROOT.glob("fxfuse/**/*.py"), *_ROOT.glob("fxfuse/**/*.jinja")])
    return {
        "device": torch.cuda.get_device_name(bench.device) if bench.gpu else "cpu (interpreter)",
        "python": platform.python_version(),
        **{name: importlib.metadata.version(name) for name in ("torch", "triton", "transformers")},
        "source": hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12],
    }


class Results:
    def __init__(self, path: Path, environment: dict[str, str]) -> None:
        self._path, self._stamp = path, {"format": FORMAT, "environment": environment}
        self._latest: dict[tuple[str, str], dict[str, Any]] = {}
        text = path.read_text(errors="replace") if path.exists() else ""
        for line in text.splitlines():
            try:
                record = json.loads(line)
            except json.JSONDecodeError:  # a run was killed as it wrote
                continue
            if isinstance(record, dict) and all(record.get(key) == value for key, value in self._stamp.items()):
                self._latest[record["part"], record["case"]] = record
        if text and not text.endswith("\n"):
            self._append("")

    def add(self, part: str, result: Result) -> None:
        self._latest[part, result.case] = record = {"part": part, **dataclasses.asdict(result), **self._stamp}
        self._append(json.dumps(record))

    def _append(self, line: str) -> None:
        with self._path.open("a") as file:
            file.write(line + "\n")

    def of(self, parts: Sequence[str], status: str | None = None) -> list[dict[str, Any]]:
        return [r for r in self._latest.values() if r["part"] in parts and status in (None, r["status"])]

    def table(self, parts: Sequence[str]) -> Iterator[str]:
        for record in self.of(parts, "failed")[:20]:
            yield f"FAILED {record['case']}: {' '.join(record['reason'].split())[:240]}"
        for record in self.of(parts, "passed"):
            if times := record["details"].get("median_ms"):
                ratio = min(times[name] for name in RIVALS) / min(times[name] for name in OURS)
                listed = ", ".join(f"{name} {ms:.3f}" for name, ms in times.items())
                yield f"{record['case']} (ms): {listed}; {ratio:.2f}x the faster torch.compile"
        yield f"{'part':14}" + "".join(f"{status:>9}" for status in _STATUSES)
        for part in parts:
            counts = Counter(record["status"] for record in self.of([part]))
            yield f"{part:14}" + "".join(f"{counts[status]:9}" for status in _STATUSES)
