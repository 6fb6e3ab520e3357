"""Finds the tensors of a safetensors checkpoint, and reads them one at a time."""

from __future__ import annotations

import json
import os
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from fxfuse.sharding.plan import Split

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"


class Files:
    """`path` is a file, an index, a folder with either, or the id of a model on the Hub."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.fspath(path)
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._places: dict[str, Path] = {}
        for file in _files(Path(self.path).expanduser() if _is_local(self.path) else _downloaded(self.path)):
            try:
                with safe_open(file, "pt") as opened:
                    shapes = {key: tuple(opened.get_slice(key).get_shape()) for key in opened.keys()}  # noqa: SIM118
            except SafetensorError as error:
                raise ValueError(f"{file} is not a whole safetensors file ({error})") from error
            if twice := sorted(shapes.keys() & self.shapes.keys()):
                raise ValueError(f"{twice[0]} is both in {file} and in {self._places[twice[0]]}")
            self.shapes |= shapes
            self._places |= dict.fromkeys(shapes, file)

    def read(self, key: str, split: Split | None = None, rank: int = 0) -> Tensor:
        """A copy. The file is mapped anew each time, or all that has been read would stay resident."""
        with safe_open(self._places[key], "pt") as opened:
            return opened.get_tensor(key).clone() if split is None else split.take(opened.get_slice(key), rank)


def _is_local(path: str) -> bool:
    """A Hub id is one or two names, the first of which is no folder here."""
    parts = Path(path).parts
    is_odd = len(parts) not in (1, 2) or path.startswith((".", "~")) or path.endswith((".safetensors", ".json"))
    return is_odd or os.path.exists(parts[0])


def _downloaded(name: str) -> Path:
    from huggingface_hub import errors, hf_hub_download

    try:
        try:
            return Path(hf_hub_download(name, SINGLE))
        except errors.EntryNotFoundError:
            index = Path(hf_hub_download(name, INDEX))
        for file in _listed(index):
            hf_hub_download(name, file)
        return index
    except Exception as error:
        cause = type(error).__name__
        raise FileNotFoundError(
            f"{name} is not a local path, and the Hub gave no safetensors for it ({cause})"
        ) from error


def _files(path: Path) -> list[Path]:
    if path.is_dir():
        named = [path / name for name in (SINGLE, INDEX) if (path / name).is_file()]
        if found := named or sorted(path.glob("*.safetensors.index.json")):
            return _files(found[0])
        if not (found := sorted(path.glob("*.safetensors"))):
            raise FileNotFoundError(f"the folder {path} holds no .safetensors file")
        return found
    if not path.is_file():
        raise FileNotFoundError(f"there is no file or folder {path}")
    files = [path.parent / name for name in _listed(path)] if path.suffix == ".json" else [path]
    for file in files:
        if not file.is_file():
            raise FileNotFoundError(f"{path} lists {file.name}, which is not there")
    return files


def _listed(index: Path) -> list[str]:
    try:
        return sorted(set(json.loads(index.read_text(encoding="utf-8"))["weight_map"].values()))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{index} is not an index with a weight_map") from error
