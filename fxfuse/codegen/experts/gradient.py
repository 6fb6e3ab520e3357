"""Generates and launches the kernel for the gradient of a stack of weights."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fxfuse.codegen import source
from fxfuse.codegen.arguments import dot_precision, matrix
from fxfuse.codegen.experts.order import sort_pairs
from fxfuse.codegen.experts.random_ids import random_ids
from fxfuse.codegen.experts.spec import GradientSpec
from fxfuse.codegen.kernel import Call, Kernel, Launcher
from fxfuse.codegen.tiles import Bucket, Hardware, Sizes, Tile, blocks, fitting, snug_block
from fxfuse.ir.routed import WEIGHT_GRADIENT


class GradientKernel(Kernel[GradientSpec]):
    def reference(self, tensors: Sequence[Tensor], *, exact: bool = False) -> list[Tensor]:
        spec, (given, x, ids) = self.spec, tensors
        given = given.to(spec.dtype)
        return [WEIGHT_GRADIENT(given.float() if exact else given, x, ids, spec.experts, spec.repeats).to(spec.dtype)]

    def generate(self) -> source.Source:
        return source.fill("fxfuse.codegen.experts.gradient_skeleton", "gradient")

    def arguments(self, tensors: Sequence[Tensor], outputs: list[Tensor]) -> tuple[dict[str, Any], Sizes]:
        (given, x, ids), (result,) = tensors, outputs
        arguments = {
            "given": matrix(given),
            "x": matrix(x),
            "order": None,  # `launch` adds it
            "result": result,
            "REPEATS": ids.shape[1] if self.spec.repeats else 1,
            "OUT": given.shape[1],
            "IN": x.shape[1],
        }
        widest = max(given.element_size(), x.element_size())
        return arguments, Sizes(ids.numel(), (given.shape[1], x.shape[1]), element_bytes=widest)

    def constants(self, sizes: Sizes, tile: Tile) -> dict[str, Any]:
        return super().constants(sizes, tile) | {"BLOCK_K": tile.k, "PRECISION": dot_precision()}

    def programs(self, sizes: Sizes, tile: Tile) -> int:
        return self.spec.experts * blocks(sizes.columns[0], tile.m) * blocks(sizes.columns[1], tile.n)

    def gpu_tiles(self, sizes: Sizes, gpu: Hardware) -> list[Tile]:
        if self.spec.dtype.itemsize == 4:
            return [Tile(64, 64, 16, 3, 8)]
        tiles = [Tile(128, 128, 32, 4, 8), Tile(128, 256, 64, 4, 8), Tile(64, 64, 32, 3)]
        return fitting(tiles, lambda tile: tile.stages * tile.k * (tile.m + tile.n) * sizes.element_bytes, gpu)

    def interpreter_tile(self, sizes: Sizes) -> Tile:
        return Tile(snug_block(sizes.columns[0], 1024), snug_block(sizes.columns[1], 1024), 64)

    def launch(self, device: Launcher, call: Call, tile: Tile) -> None:
        order = sort_pairs(device, call.tensors[2], self.spec.experts)
        device.launch(self.source, replace(call, arguments=call.arguments | {"order": order}), tile)

    def bucket(self, call: Call) -> Bucket:
        return super().bucket(call)._replace(precision=dot_precision())

    def test_inputs(self, tensors: Sequence[Tensor], random_like: Callable[[Tensor], Tensor]) -> list[Tensor]:
        given, x, ids = tensors
        return [random_like(given), random_like(x), random_ids(ids, self.spec.experts, random_like)]

    @property
    def product_dtype(self) -> torch.dtype:
        return self.spec.dtype
