"""Generates and launches the convolution's kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from fxfuse.codegen import source
from fxfuse.codegen.arguments import strided
from fxfuse.codegen.convolution.spec import ConvolutionSpec
from fxfuse.codegen.kernel import Kernel
from fxfuse.codegen.tiles import Hardware, Sizes, Tile, blocks, power_of_two, snug_block, tallest_tile
from fxfuse.ir.expr import evaluate, numbered, operand


class Taps(NamedTuple):
    pointer: Tensor
    group: int
    channel: int
    tap: int


class TapsByToken(NamedTuple):
    pointer: Tensor
    batch: int
    token: int
    group: int
    channel: int
    tap: int


class ConvolutionKernel(Kernel[ConvolutionSpec]):
    def reference(self, tensors: Sequence[Tensor], *, exact: bool = False) -> list[Tensor]:
        spec, x = self.spec, tensors[0]
        terms, operands = spec.by_token(tensors)
        before, tokens = max(-min(spec.offsets), 0), x.shape[2] + spec.extra
        padded = F.pad(x.mT.float(), (0, 0, before, max(spec.extra + max(spec.offsets), 0)))
        total: Any = operands[0].float() if spec.bias else 0
        for tap, offset in enumerate(spec.offsets):
            weight: Any = sum(term[..., tap].float() for term in terms)
            total = total + padded.narrow(1, before + offset, tokens) * weight.flatten(2)
        values = evaluate(
            [result.value for result in spec.results], numbered([total, *operands[spec.bias :]]), x.device
        )
        outputs = spec.allocate(tensors)
        return [
            out.copy_(spec.channels_last(value.expand_as(total))) for out, value in zip(outputs, values, strict=True)
        ]

    def generate(self) -> source.Source:
        spec = self.spec

        def load(place: int, dtype: Any) -> str:
            return source.load(f"at(operands[{place}], batch, tokens, channels)", ["inside"], dtype)

        loads = {operand(0).name: f"total + {load(0, None)}" if spec.bias else "total"}
        loads |= {operand(1 + i).name: load(spec.bias + i, dtype) for i, dtype in enumerate(spec.operands)}
        lines, values = source.statements([result.value for result in spec.results], loads)
        lines += [f"tl.store(at(outputs[{i}], batch, tokens, channels), {v}, inside)" for i, v in enumerate(values)]
        taps = {"FIRST": spec.offsets[0], "STEP": spec.offsets[1] - spec.offsets[0], "TAPS": len(spec.offsets)}
        return source.fill("fxfuse.codegen.convolution.skeleton", "convolution", epilogue=lines, **taps)

    def arguments(self, tensors: Sequence[Tensor], outputs: list[Tensor]) -> tuple[dict[str, Any], Sizes]:
        spec, (batch, channels, length) = self.spec, tensors[0].shape
        terms, operands = spec.by_token(tensors)
        given = tensors[1 : 1 + spec.terms]
        arguments = {
            "x": strided(tensors[0].mT),
            "terms": tuple(
                TapsByToken(term, *term.stride()) if each.dim() > 3 else Taps(term, *term.stride()[2:])
                for term, each in zip(terms, given, strict=True)
            ),
            "operands": tuple(map(strided, operands)),
            "outputs": tuple(strided(spec.channels_last(output)) for output in outputs),
            "LENGTH": length,
            "TOKENS": length + spec.extra,
            "CHANNELS": channels,
            "GROUP": channels // (spec.groups or 1),
        }
        return arguments, Sizes(length + spec.extra, (channels,), batches=batch)

    def programs(self, sizes: Sizes, tile: Tile) -> int:
        return sizes.batches * blocks(sizes.rows, tile.m) * blocks(sizes.columns[0], tile.n)

    def gpu_tiles(self, sizes: Sizes, gpu: Hardware) -> list[Tile]:
        """Either axis may be the contiguous one, so a tile is long enough along both."""
        return list(dict.fromkeys(Tile(min(power_of_two(sizes.rows), m), n, warps=8) for m, n in ((32, 64), (16, 128))))

    def interpreter_tile(self, sizes: Sizes) -> Tile:
        return tallest_tile(sizes.rows, snug_block(sizes.columns[0], 1024))
