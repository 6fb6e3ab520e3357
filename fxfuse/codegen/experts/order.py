"""Generates and launches the kernel that sorts pairs by expert, so that each expert's rows can share tiles."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxfuse.codegen import source
from fxfuse.codegen.arguments import Constant, vector
from fxfuse.codegen.experts.spec import OrderSpec
from fxfuse.codegen.kernel import Kernel, Launcher, run_default
from fxfuse.codegen.tiles import Hardware, Sizes, Tile, power_of_two


class Order(NamedTuple):
    pairs: Tensor
    ends: Tensor
    runs: Constant  # the size of a block that holds all `ends`


def sort_pairs(device: Launcher, ids: Tensor, experts: int) -> Order:
    pairs, ends = run_default(device, OrderSpec(experts), [ids])
    return Order(pairs, ends, Constant(power_of_two(experts + 1)))


class OrderKernel(Kernel[OrderSpec]):
    def reference(self, tensors: Sequence[Tensor], *, exact: bool = False) -> list[Tensor]:
        ids, count = tensors[0].flatten(), self.spec.experts
        ordered, pairs = torch.where((ids >= 0) & (ids < count), ids, count).sort(stable=True)
        ends = torch.searchsorted(ordered, torch.arange(count + 1, device=ids.device), right=True)
        return [pairs.int(), ends.int()]

    def generate(self) -> source.Source:
        return source.fill("fxfuse.codegen.experts.order_skeleton", "order")

    def arguments(self, tensors: Sequence[Tensor], outputs: list[Tensor]) -> tuple[dict[str, Any], Sizes]:
        ids, (pairs, ends), count = tensors[0].flatten(), outputs, self.spec.experts
        arguments = {"ids": vector(ids), "pairs": pairs, "ends": ends, "M": len(ids), "EXPERTS": count}
        return arguments, Sizes(len(ids), (count,))

    def programs(self, sizes: Sizes, tile: Tile) -> int:
        return self.spec.experts + 1

    def gpu_tiles(self, sizes: Sizes, gpu: Hardware) -> list[Tile]:
        return [Tile(1, 8192, warps=16)]

    def interpreter_tile(self, sizes: Sizes) -> Tile:
        return Tile(1, 256)
