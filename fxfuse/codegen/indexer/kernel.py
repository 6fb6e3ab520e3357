"""Generates and launches the indexer's kernel. Under autograd, its reference runs instead."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from fxfuse.codegen import source
from fxfuse.codegen.arguments import dot_precision, strided
from fxfuse.codegen.indexer.spec import IndexerSpec
from fxfuse.codegen.kernel import Call, Kernel, without_autocast
from fxfuse.codegen.tiles import Bucket, Hardware, Sizes, Tile, blocks, dot_size, fitting, power_of_two, snug_block
from fxfuse.ir.expr import evaluate, numbered


class IndexerKernel(Kernel[IndexerSpec]):
    def reference(self, tensors: Sequence[Tensor], *, exact: bool = False) -> list[Tensor]:
        spec, (q, k, weights) = self.spec, _with_four_axes(tensors)
        dtype = torch.float32 if exact else torch.promote_types(spec.dtype, spec.result)
        with without_autocast(q):
            product = q.to(spec.dtype).to(dtype) @ k.to(spec.dtype).to(dtype)
            (scores,) = evaluate([spec.score], numbered([product]), q.device)
            return [(weights.float() @ scores).to(spec.result)]

    def generate(self) -> source.Source:
        score = source.returning([self.spec.score], {})
        return source.fill("fxfuse.codegen.indexer.skeleton", "indexer", DTYPE=self.spec.dtype, score=score)

    def arguments(self, tensors: Sequence[Tensor], outputs: list[Tensor]) -> tuple[dict[str, Any], Sizes]:
        (batches, queries, heads, size), keys = tensors[0].shape, tensors[1].shape[-1]
        arguments: dict[str, Any] = dict(
            zip(("q", "k", "weights"), map(strided, _with_four_axes(tensors)), strict=True)
        )
        arguments |= {"output": outputs[0], "QUERIES": queries, "KEYS": keys, "HEADS": heads, "SIZE": size}
        arguments |= {"PRECISION": dot_precision(), "BLOCK_H": dot_size(heads), "BLOCK_D": dot_size(size)}
        return arguments, Sizes(queries, (keys,), (heads, size), batches, self.spec.dtype.itemsize)

    def programs(self, sizes: Sizes, tile: Tile) -> int:
        return sizes.batches * blocks(sizes.rows, tile.m) * blocks(sizes.columns[0], tile.n)

    def gpu_tiles(self, sizes: Sizes, gpu: Hardware) -> list[Tile]:
        heads, size = map(dot_size, sizes.depth)
        m = min(power_of_two(sizes.rows), 32)
        # Without tensor cores, both factors pass through registers.
        tiles = [Tile(m, 32, warps=8), Tile(m, 16, warps=8)]
        if sizes.element_bytes == 2:
            tiles = [Tile(m, 128, stages=3, warps=8), Tile(m, 64, stages=3), Tile(m, 64)]
        return fitting(tiles, lambda tile: (tile.n + tile.stages * heads) * size * sizes.element_bytes, gpu)

    def interpreter_tile(self, sizes: Sizes) -> Tile:
        return Tile(power_of_two(sizes.rows), snug_block(sizes.columns[0], 1024))

    def bucket(self, call: Call) -> Bucket:
        keys = power_of_two(call.sizes.columns[0])
        return super().bucket(call)._replace(columns=(keys,), precision=call.arguments["PRECISION"])

    def family(self, bucket: Bucket) -> Hashable:
        return bucket._replace(batches=0, rows=0, columns=())

    @property
    def product_dtype(self) -> torch.dtype | None:
        return self.spec.dtype


def _with_four_axes(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor if tensor.dim() == 4 else tensor.unsqueeze(1) for tensor in tensors]
