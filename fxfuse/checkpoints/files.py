"""Finds the tensors of a safetensors checkpoint, and reads them one at a time."""

from __future__ import annotations

import json
import os
import warnings
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from fxfuse.sharding.plan import Split

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"


class Files:
    """The files of a safetensors checkpoint. `path` is a file, an index, a folder with either, or a Hub id."""

    def __init__(self, path: str | os.PathLike[str], *, has_config: bool) -> None:
        self.path = os.fspath(path)
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.dtypes: dict[str, str] = {}  # as safetensors spells them, such as BF16 or F8_E4M3
        self._places: dict[str, Path] = {}
        for file in _files(self._start(has_config)):
            try:
                with safe_open(file, "pt") as opened:
                    slices = {key: opened.get_slice(key) for key in opened.keys()}  # noqa: SIM118
                    shapes = {key: tuple(each.get_shape()) for key, each in slices.items()}
                    self.dtypes |= {key: each.get_dtype() for key, each in slices.items()}
            except SafetensorError as error:
                raise ValueError(f"{file} is not a whole safetensors file ({error})") from error
            if twice := sorted(shapes.keys() & self.shapes.keys()):
                raise ValueError(f"{twice[0]} is both in {file} and in {self._places[twice[0]]}")
            self.shapes |= shapes
            self._places |= dict.fromkeys(shapes, file)

    def _start(self, has_config: bool) -> Path:
        """Returns the file or folder to read. The config of a transformers model may name the file of its weights."""
        path = Path(self.path).expanduser()
        if _is_local(self.path) and not path.is_dir():
            return path
        named = (self.config("config.json") or {}).get("transformers_weights") if has_config else None
        if named is not None and (Path(str(named)).is_absolute() or ".." in Path(str(named)).parts):
            raise ValueError(f"transformers_weights in the config of {self.path} names {named}, outside its folder")
        return path / str(named or "") if _is_local(self.path) else _downloaded(self.path, named)

    def read(self, key: str, split: Split | None = None, rank: int = 0) -> Tensor:
        """Returns a copy of a tensor or of a rank's shard. The file is remapped, or all reads would stay resident."""
        with safe_open(self._places[key], "pt") as opened:
            return opened.get_tensor(key).clone() if split is None else split.take(opened.get_slice(key), rank)

    def config(self, name: str) -> dict[str, Any] | None:
        """Returns the JSON file `name` beside the weights, or None if `from_pretrained` would not find it."""
        path = Path(self.path).expanduser()
        if not _is_local(self.path):
            file = _downloaded_if_there(self.path, name)
        elif path.is_dir():
            file = path / name
        else:
            file = path.with_name(name) if path.name in (SINGLE, INDEX) else None
        return _json_object(file) if file is not None and file.is_file() else None


def _is_local(path: str) -> bool:
    """Returns False if `path` looks like a Hub id: one or two names, the first of which does not exist here."""
    parts = Path(path).parts
    is_odd = len(parts) not in (1, 2) or path.startswith((".", "~")) or path.endswith((".safetensors", ".json"))
    return is_odd or os.path.exists(parts[0])


def _downloaded(name: str, file_name: str | None) -> Path:
    from huggingface_hub import errors, hf_hub_download

    try:
        try:
            found = Path(hf_hub_download(name, file_name or SINGLE))
        except errors.EntryNotFoundError:
            found = Path(hf_hub_download(name, file_name or INDEX))
        for file in _listed(found) if found.suffix == ".json" else ():
            hf_hub_download(name, file)
        return found
    except Exception as error:
        cause = type(error).__name__
        raise FileNotFoundError(
            f"{name} is not a local path, and the Hub gave no safetensors for it ({cause})"
        ) from error


def _downloaded_if_there(repository: str, name: str) -> Path | None:
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        return Path(hf_hub_download(repository, name))
    except errors.LocalEntryNotFoundError:
        if try_to_load_from_cache(repository, name) is None:  # the cache also records files that do not exist
            warnings.warn(f"the Hub cannot be reached, so any {name} of {repository} is not read", stacklevel=1)
    except errors.EntryNotFoundError:
        pass
    return None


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
        return sorted(set(_json_object(index)["weight_map"].values()))
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{index} is not an index with a weight_map") from error


def _json_object(file: Path) -> dict[str, Any]:
    try:
        fields = json.loads(file.read_bytes())  # given bytes, json accepts a byte order mark
    except ValueError as error:
        raise ValueError(f"{file} is not valid JSON ({error})") from error
    if not isinstance(fields, dict):
        raise ValueError(f"{file} holds no JSON object")
    return fields
