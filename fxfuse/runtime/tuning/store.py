"""Stores the tuner's measurements on disk: one JSON file for each GPU, set of versions, kernel and bucket.

A file holds only names and numbers. One that is damaged or unreadable is treated as absent.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import logging
import math
import os
import uuid
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from fxfuse.codegen.tiles import Bucket
from fxfuse.compat import __version__
from fxfuse.reports.text import summary

log = logging.getLogger("fxfuse")

FORMAT = 1
_MAX_BYTES = 1 << 20  # a real file has a few hundred bytes


@dataclass(frozen=True)
class Measurements:
    """The time of each schedule that passed its check, and why each that failed was dropped, by `str(schedule)`."""

    milliseconds: dict[str, float] = field(default_factory=dict)
    dropped: dict[str, str] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)  # those that were not worth compiling


def key_for(gpu: str, kernel: str, bucket: Bucket) -> dict[str, Any]:
    import triton

    versions = {"torch": str(torch.__version__), "triton": triton.__version__, "fxfuse": __version__}
    return {"format": FORMAT, "gpu": gpu, **versions, "kernel": kernel, "bucket": bucket._asdict()}


def folder() -> Path:
    if chosen := os.environ.get("FXFUSE_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fxfuse"


def load(key: Mapping[str, Any]) -> Measurements:
    try:
        path = _path(key)
        if path.is_file() and path.stat().st_size <= _MAX_BYTES:
            return _parse(path.read_bytes(), key)
    # RuntimeError: the user has no home folder, or the JSON is nested too deeply.
    except (OSError, ValueError, RuntimeError) as error:
        log.info("ignoring what is stored for %s: %s", key["kernel"], summary(error))
    return Measurements()


def save(key: Mapping[str, Any], measurements: Measurements) -> None:
    fields = {name: held for name, held in asdict(measurements).items() if held or name != "skipped"}
    write(lambda: _path(key), lambda draft: draft.write_text(json.dumps({"key": key, **fields}, indent=1)))


def write(find_path: Callable[[], Path], fill: Callable[[Path], object]) -> None:
    """Writes a file of the cache atomically. If two processes race, the later one wins, and either result is valid."""
    try:
        path = find_path()
        path.parent.mkdir(parents=True, exist_ok=True)
        # We avoid `tempfile`, whose files only their owner can read: a service may run as another user.
        draft = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
        try:
            fill(draft)
            draft.replace(path)
        finally:
            with contextlib.suppress(OSError):
                draft.unlink()
    except (OSError, RuntimeError) as error:
        if (setting := os.environ.get("FXFUSE_CACHE_DIR")) not in _unwritable:
            _unwritable.add(setting)
            advice = "set FXFUSE_CACHE_DIR to a folder that can be written"
            log.warning("fxfuse cannot write its cache, so the next process repeats the work (%s); %s", error, advice)


_unwritable: set[str | None] = set()


def _path(key: Mapping[str, Any]) -> Path:
    return folder() / f"tuning-v{FORMAT}" / f"{hashlib.sha256(_canonical(key).encode()).hexdigest()[:32]}.json"


def _canonical(key: object) -> str:
    return json.dumps(key, sort_keys=True)


def _parse(content: bytes, key: Mapping[str, Any]) -> Measurements:
    match json.loads(content):
        case {"key": found, "milliseconds": dict(times), "dropped": dict(dropped), **rest} if (
            _canonical(found) == _canonical(key)
            and all(isinstance(time, float) and 0 <= time < math.inf for time in times.values())
            and all(isinstance(reason, str) for reason in dropped.values())
            and times.keys().isdisjoint(dropped)
            and isinstance(skipped := rest.get("skipped", []), list)
            and all(isinstance(name, str) for name in skipped)
        ):
            return Measurements(times, dropped, skipped)
    raise ValueError("the file is for another key, or in another format")
