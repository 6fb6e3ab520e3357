"""Where a checkpoint holds each of a model's tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import Module

from fxfuse.checkpoints.files import Files
from fxfuse.integrations.parts import derives_from
from fxfuse.sharding.plan import Split


@dataclass(frozen=True)
class Source:
    """One tensor of the `files`, or one that transformers will `convert` from several."""

    files: Files
    keys: list[str]
    shape: tuple[int, ...]
    convert: Callable[[], Tensor] | None = None

    def read(self, split: Split | None = None, rank: int = 0) -> Tensor:
        return self.files.read(self.keys[0], split, rank) if self.convert is None else part(self.convert, split, rank)


def part(make: Callable[[], Tensor], split: Split | None, rank: int) -> Tensor:
    return make().contiguous() if split is None else split.take(make(), rank)


def sources_of(model: Module, files: Files, saved: Mapping[str, Tensor]) -> dict[str, Source]:
    """Returns the source of each of the model's `saved` tensors that the checkpoint holds."""
    if not derives_from(model, "PreTrainedModel"):
        return {key: Source(files, [key], shape) for key, shape in files.shapes.items() if key in saved}
    from fxfuse.integrations.weights import renamed

    keys, conversions = renamed(model, files.shapes, saved)
    sources = {name: Source(files, [key], files.shapes[key]) for name, key in keys.items()}
    for conversion in conversions:
        for name, shell in conversion(lambda key: torch.empty(files.shapes[key], device="meta")).items():
            convert = functools.partial(lambda conversion, name: conversion(files.read)[name], conversion, name)
            sources.setdefault(name, Source(files, [key for key, _ in conversion.sources], tuple(shell.shape), convert))
    return {name: source for name, source in sources.items() if name in saved}
