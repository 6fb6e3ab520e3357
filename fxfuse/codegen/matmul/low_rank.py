"""Generates and launches the low-rank kernel, which is bound by reading each x once."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxfuse.codegen import source
from fxfuse.codegen.arguments import Constant, Matrix, fixed_strides, matrix
from fxfuse.codegen.kernel import Call, Kernel, Launcher, Schedule, is_finite, reference, without_autocast
from fxfuse.codegen.matmul.kernel import Input, loop_for, prologue_code, with_partials
from fxfuse.codegen.matmul.low_rank_spec import LowRankProduct, LowRankSpec, LowRankTensors
from fxfuse.codegen.matmul.tiles import DECODE_ROWS
from fxfuse.codegen.matmul.vendor import as_matrix
from fxfuse.codegen.row import kernel as row
from fxfuse.codegen.tiles import Bucket, Hardware, Sizes, Tile, blocks, dot_size, fitting, power_of_two, snug_block

_MAX_SPLITS = 16


class ProductArguments(NamedTuple):
    x: Input
    weight: Matrix
    mask: Matrix | tuple[()]
    scale: tuple[Tensor, ...]
    result: Matrix
    width: Constant  # of x
    rank: Constant
    constant: float
    split: Constant


class LowRankKernel(Kernel[LowRankSpec]):
    """In its `Sizes`, `rows` and `depth` are the rows and the width of each x, and `columns` the ranks."""

    def reference(self, tensors: Sequence[Tensor], *, exact: bool = False) -> list[Tensor]:
        spec, (named, norm) = self.spec, self.spec.split(tensors)
        if spec.prologue is not None:
            (normed,) = reference(spec.prologue, norm)
            named = [replace(own, x=normed) for own in named]

        def compute(product: LowRankProduct, own: LowRankTensors[Tensor]) -> Tensor:
            x = (own.x if own.mask is None else own.x * own.mask).to(spec.dtype)
            weight = own.weight if product.split else own.weight.to(spec.dtype)
            if exact or product.split or product.dtype != spec.dtype:
                x, weight = x.float(), weight.float()
            result = (as_matrix(x).mT @ as_matrix(weight) if spec.over_rows else x @ weight.mT).float()
            result = result * product.constant * (1.0 if own.scale is None else own.scale.reshape(()))
            return (result.mT if product.transposed else result).to(product.dtype).contiguous()

        with without_autocast(tensors[0]):
            return list(map(compute, spec.products, named))

    def generate(self) -> source.Source:
        spec, skeleton = self.spec, "fxfuse.codegen.matmul.low_rank_skeleton"
        return source.fill(
            skeleton, "low_rank", DTYPE=spec.dtype, ANY_DEPTH=spec.over_rows, **prologue_code(spec.prologue)
        )

    def arguments(self, tensors: Sequence[Tensor], outputs: list[Tensor]) -> tuple[dict[str, Any], Sizes]:
        spec, (named, prologue), rows = self.spec, self.spec.split(tensors), tensors[0].shape[:-1]
        norm = row.operands(prologue, rows) or None

        def oriented(given: Matrix) -> Matrix:
            return Matrix(given.pointer, given.column, given.row) if spec.over_rows else given

        def arguments(product: LowRankProduct, own: LowRankTensors[Tensor], result: Tensor) -> ProductArguments:
            width, result = Constant(own.x.shape[-1]), result.mT if product.transposed else result
            return ProductArguments(
                Input(*(norm[0][:3] if norm else oriented(matrix(own.x))), rows.numel() if spec.over_rows else width),
                oriented(fixed_strides(own.weight)),
                () if own.mask is None else oriented(matrix(own.mask)),
                () if own.scale is None else (own.scale,),
                fixed_strides(result),
                width,
                Constant(result.shape[-1]),
                product.constant,
                Constant(product.split),
            )

        products = tuple(map(arguments, spec.products, named, outputs))
        sizes = Sizes(
            rows.numel(),
            columns=tuple(int(each.rank) for each in products),
            depth=tuple(int(each.width) for each in products),
            element_bytes=max(own.x.element_size() for own in named),
            x_transposed=spec.over_rows,
        )
        return {"products": products, "norm": norm, "partials": None, "M": sizes.rows}, sizes

    def constants(self, sizes: Sizes, tile: Tile) -> dict[str, Any]:
        loop = loop_for(self.spec.prologue, sizes, tile, early=False)._replace(even_rows=False)
        return super().constants(sizes, tile) | {"splits": tile.splits, "LOOP": loop}

    def programs(self, sizes: Sizes, tile: Tile) -> int:
        heights = sizes.depth if self.spec.over_rows else [sizes.rows] * len(sizes.columns)
        counts = (blocks(m, tile.m) * blocks(n, tile.n) for m, n in zip(heights, sizes.columns, strict=True))
        return sum(counts) * tile.splits

    def gpu_tiles(self, sizes: Sizes, gpu: Hardware) -> list[Tile]:
        sizes = replace(sizes, rows=power_of_two(sizes.rows))  # a bucket's calls share their candidates
        depth = dot_size(sizes.rows if self.spec.over_rows else max(sizes.depth))
        n, is_few = min(dot_size(max(sizes.columns)), 64), sizes.rows <= DECODE_ROWS and not self.spec.over_rows
        if self.spec.dtype == torch.float32:  # the product runs on scalar units, and its factors take registers too
            tiles = [Tile(16 if is_few else 32, min(n, 32), 32, 3)]
        elif is_few:
            tiles = [Tile(16, 16, 128, 4)]
        else:
            tiles = [Tile(64, n, 128 if n == 16 else 64, 3), Tile(128, n, 64, 4, 8), Tile(64, n, 32, 3)]

        def split(tile: Tile) -> Tile:
            tile, count = replace(tile, k=min(tile.k, depth)), self.programs(sizes, tile)
            most = min(blocks(2 * gpu.multiprocessors, count), depth // tile.k // 2, _MAX_SPLITS)
            return tile if 4 * count >= 3 * gpu.multiprocessors else replace(tile, splits=max(most, 1))

        def shared_estimate(tile: Tile) -> int:
            return tile.stages * tile.k * (tile.m * (sizes.element_bytes + 1) + tile.n * 4)

        tiles = fitting(map(split, tiles), shared_estimate, gpu)
        if is_few and sizes.rows == 1:  # a program takes one row of a weight, in one step if its registers allow
            k = min(depth, 8192)
            return [Tile(1, 1, k, 1, max(k // 512, 4)), *tiles]
        return tiles

    def interpreter_tile(self, sizes: Sizes) -> Tile:
        m, k = min(dot_size(sizes.rows), 256), snug_block(max(sizes.depth), 1024)
        m, k = (k, m) if self.spec.over_rows else (m, k)
        return Tile(m, dot_size(max(sizes.columns)), k)

    def launch(self, device: Launcher, call: Call, tile: Tile) -> None:
        device.launch(self.source, with_partials(call, tile, 1), tile)

    def vendor_schedules(self, call: Call) -> list[Schedule]:
        """Offers cuBLAS if it needs no pass over x before it."""
        spec = self.spec
        if spec.prologue or any(each.masked or each.split or each.dtype != spec.dtype for each in spec.products):
            return []
        return [Schedule("vendor library", lambda _, call: self.reference(call.tensors))]

    def family(self, bucket: Bucket) -> Hashable:
        return super().family(bucket), bucket.rows == 1, bucket.rows <= DECODE_ROWS

    def test_inputs(self, tensors: Sequence[Tensor], random_like: Callable[[Tensor], Tensor]) -> list[Tensor]:
        """Draws the weights too, since an adapter's up weight starts as zeros."""
        return [random_like(t) if t.dim() > 1 or not is_finite(t) else t for t in tensors]

    @property
    def product_dtype(self) -> torch.dtype:
        return self.spec.dtype
