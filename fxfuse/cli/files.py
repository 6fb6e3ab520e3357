"""Checks and writes the `--output` path. Nothing here imports torch, so a bad path is refused at once."""

from __future__ import annotations

import contextlib
import os
import tempfile
from pathlib import Path

from fxfuse.integrations.errors import as_bad_input


def writable_file(text: str) -> Path:
    path = Path(os.path.expanduser(text))
    with _writing(path):
        is_new = not os.path.lexists(path)
        path.open("a").close()
        if is_new:
            path.unlink()
    return path


def writable_folder(text: str) -> Path:
    path = Path(os.path.expanduser(text))
    with _writing(path):
        path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    return path


def write(path: Path, text: str) -> None:
    with _writing(path):
        path.write_text(text, encoding="utf-8")


def _writing(path: Path) -> contextlib.AbstractContextManager[None]:
    return as_bad_input(
        f"cannot write {path}", "Pass an --output inside a folder that exists, and that you may write to."
    )
