"""Stores compiled graphs on disk, so that a later process neither traces nor compiles them.

An entry is a pickle, and so can run code. It is opened only if it is signed with a secret that lies in Inductor's
cache, which can run code too. That also rejects a damaged file.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import hmac
import importlib
import logging
import os
import pickle
import secrets
import sys
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.fx import GraphModule

from fxfuse import compat
from fxfuse.frontend.compiler import Built
from fxfuse.ir.recipe import FP8Recipe
from fxfuse.options import Options, has_triton
from fxfuse.private import dynamo, frame_records
from fxfuse.private.frames import Frame, Graph
from fxfuse.reports.text import summary
from fxfuse.runtime.fingerprint import fingerprint
from fxfuse.runtime.tuning import store

log = logging.getLogger("fxfuse")

FORMAT = 1
MAX_ENTRIES = 8  # under one key; the oldest go first
_SECRET_BYTES = 32
_PROCESS = uuid.uuid4().hex[:16]


def key_for(options: Options, arguments: Sequence[Any], *particulars: Any) -> str | None:
    """Returns a hash of what decides a graph but has no guard, or None if graphs with these options are not stored.

    The outline of the `arguments` only keeps the entries under one key few. Guards decide whether an entry serves.
    """
    changes_weights = not options.keep_weights or options.pack_weights or isinstance(options.precision, FP8Recipe)
    if changes_weights or options.compiler != "inductor" or (state := frame_records.global_state()) is None:
        return None
    gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0))
    machine = [(gpu.name, gpu.major, gpu.minor, gpu.multi_processor_count) for gpu in gpus]
    triton = has_triton() and importlib.import_module("triton").__version__
    versions = (FORMAT, compat.__version__, fingerprint(), torch.__version__, triton, sys.version, sys.flags.optimize)
    settings = (options.key(), state, particulars, _outline(list(arguments)))
    text = repr((versions, machine, torch.backends.cpu.get_cpu_capability(), settings))
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:32]


def _outline(value: Any) -> Any:
    if isinstance(value, torch.nn.Module):
        return type(value).__qualname__, [(each.shape, each.dtype) for each in value.parameters()]
    if isinstance(value, torch.Tensor):
        return value.dtype, value.is_nested or [size == 1 for size in value.shape]
    if type(value) in (list, tuple, dict):
        return list(map(_outline, value.values() if isinstance(value, dict) else value))
    return type(value).__qualname__


def takes(gm: GraphModule, built: Built) -> bool:
    remarks = [*built.outcome.remarks, built.replays and built.replays.outcome]
    has_failed = any(getattr(remark, "kind", None) == "failed" for remark in remarks)
    return not has_failed and not dynamo.needs_gradients(gm) and frame_records.calls_only_torch(gm)


def restore(key: str, frame: Frame, finish: Callable[[Built], Callable[..., Any]]) -> Graph | None:
    """Returns the newest graph that another process stored under `key` and that serves this call, if any."""
    try:
        files = [file for file in _newest_first(key) if not file.name.startswith(_PROCESS)]
    except (OSError, RuntimeError) as error:  # RuntimeError: the user has no home folder
        log.info("ignoring the stored graphs: %s", summary(error))
        return None
    for file in files:
        try:
            content = file.read_bytes()
            if not hmac.compare_digest(content[:32], _signature(key, content[32:])):
                raise ValueError("it is damaged, or was not signed by this user on this machine")
            record, built = pickle.loads(content[32:])
            return frame.restore(record, lambda built=built: finish(pickle.loads(built)))  # type: ignore[misc]
        except Exception as error:
            log.info("ignoring the stored graph %s: %s", file.name, summary(error))
    return None


def prepare(key: str, record: Callable[[], frame_records.FrameRecord], built: Built) -> Callable[[], None]:
    """Returns a function that stores the graph. Call this before the graph runs, which may change its arguments."""
    try:
        content = pickle.dumps((record(), pickle.dumps(built)))
        content = _signature(key, content) + content
    except Exception as error:
        log.info("a graph cannot be stored: %s", summary(error))
        return lambda: None

    def save() -> None:
        store.write(
            lambda: _folder(key) / f"{_PROCESS}-{uuid.uuid4().hex[:16]}.graph", lambda draft: draft.write_bytes(content)
        )
        with contextlib.suppress(OSError, RuntimeError):
            for file in _newest_first(key)[MAX_ENTRIES:]:
                file.unlink()

    return save


def _folder(key: str) -> Path:
    return store.folder() / f"graphs-v{FORMAT}" / key


def _newest_first(key: str) -> list[Path]:
    return sorted(_folder(key).glob("*.graph"), key=lambda file: file.stat().st_mtime_ns, reverse=True)


def _signature(key: str, content: bytes) -> bytes:
    path = frame_records.inductor_folder() / "fxfuse-secret"
    with contextlib.suppress(FileExistsError), open(path, "xb", opener=functools.partial(os.open, mode=0o600)) as file:
        file.write(secrets.token_bytes(_SECRET_BYTES))
    if len(secret := path.read_bytes()) != _SECRET_BYTES:
        path.unlink()
        raise ValueError(f"{path} is damaged")
    return hmac.digest(secret, key.encode() + content, "sha256")
