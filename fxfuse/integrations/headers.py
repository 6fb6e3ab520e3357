"""Reads the names, shapes and dtypes in a checkpoint's safetensors files, and downloads no weights."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from pathlib import Path

import torch
from huggingface_hub import get_safetensors_metadata, try_to_load_from_cache
from safetensors import safe_open
from torch import Tensor

from fxfuse.integrations.errors import as_bad_input
from fxfuse.integrations.source import CONFIG, Source

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
}


@dataclass
class Headers:
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    dtypes: dict[str, str] = field(default_factory=dict)  # as safetensors spells them
    metadata: dict[str, str] = field(default_factory=dict)
    places: dict[str, Path] = field(default_factory=dict)  # empty if the files are only on the Hub

    def on_meta(self, key: str) -> Tensor:
        return torch.empty(self.shapes[key], dtype=_DTYPES[self.dtypes[key]], device="meta")

    def read(self, key: str) -> Tensor:
        with safe_open(self.places[key], "pt") as opened:
            return opened.get_tensor(key)


def headers_of(source: Source) -> Headers:
    """The result is empty if the checkpoint has no safetensors files, or the Hub does not give them."""
    with as_bad_input(f"cannot read the weight files of {source.name}", "Download or save them again."):
        if Path(source.name).exists():
            return _local(_files_in(Path(source.name)))
        config = try_to_load_from_cache(source.name, CONFIG, revision=source.revision)
        files = _files_in(Path(config).parent) if isinstance(config, str) else []
        return _local(files) if files and all(file.is_file() for file in files) else _remote(source)


def _files_in(folder: Path) -> list[Path]:
    if (folder / _SINGLE).is_file():
        return [folder / _SINGLE]
    if (folder / _INDEX).is_file():
        return sorted({folder / name for name in json.loads((folder / _INDEX).read_bytes())["weight_map"].values()})
    return []


def _local(files: list[Path]) -> Headers:
    found = Headers()
    for file in files:
        with safe_open(file, "pt") as opened:
            found.metadata |= opened.metadata() or {}
            for key in opened.keys():  # noqa: SIM118
                part = opened.get_slice(key)
                found.shapes[key], found.dtypes[key], found.places[key] = (*part.get_shape(),), part.get_dtype(), file
    return found


def _remote(source: Source) -> Headers:
    found = Headers()
    try:
        files = get_safetensors_metadata(source.name, revision=source.revision).files_metadata
    except Exception:  # the client's errors depend on its HTTP library, and a command may need only the config
        return found
    for file in files.values():
        found.metadata |= file.metadata or {}
        for key, part in file.tensors.items():
            found.shapes[key], found.dtypes[key] = tuple(part.shape), part.dtype
    return found
