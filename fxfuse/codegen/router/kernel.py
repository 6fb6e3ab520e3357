"""Generates and launches the router's kernel. Under autograd, its reference runs instead."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fxfuse.codegen import source
from fxfuse.codegen.arguments import Constant
from fxfuse.codegen.kernel import Kernel, is_finite, without_autocast
from fxfuse.codegen.router.reference import STEPS, WITH_FIRST_OF_EQUALS
from fxfuse.codegen.router.spec import RouterSpec, step_result
from fxfuse.codegen.row import kernel as row
from fxfuse.codegen.row.spec import RowSpec
from fxfuse.codegen.tiles import Hardware, Sizes, Tile, blocks, power_of_two
from fxfuse.ir.expr import evaluate, numbered, operand

_TEST_ROWS = 7


class RouterKernel(Kernel[RouterSpec]):
    def reference(self, tensors: Sequence[Tensor], *, exact: bool = False) -> list[Tensor]:
        spec, first, variables = self.spec, tensors[0], numbered(tensors)
        rows, steps = first.shape[:-1], WITH_FIRST_OF_EQUALS if exact else STEPS
        with without_autocast(first):
            for place, step in enumerate(spec.steps):
                x, *others = evaluate(step.args, variables, first.device)
                args = [
                    x.expand(*rows, step.sizes[0]),
                    *(each.expand(*rows, *each.shape[-1:] or [1]) for each in others),
                ]
                variables[step_result(place).name] = steps[step.name](*args, *step.sizes)
        values = evaluate([result.value for result in spec.results], variables, first.device)
        return [
            value.expand(*rows, result.width).to(result.dtype, copy=True, memory_format=torch.contiguous_format)
            for value, result in zip(values, spec.results, strict=True)
        ]

    def generate(self) -> source.Source:
        spec, lines = self.spec, []
        loads = row.loads(RowSpec(spec.operands, ()))
        for place, name in enumerate(operand(place).name for place in range(len(spec.operands))):
            lines += [f"in_row = columns < widths[{place}]", f"{name} = {loads[name]}"]
        for place, step in enumerate(spec.steps):
            code, args = source.statements(step.args, {})
            call = ", ".join([*(f"tl.broadcast({arg}, zero)[0]" for arg in args), *map(str, step.sizes)])
            lines += [*code, f"{step_result(place).name} = {step.name}({call})"]
        code, values = source.statements([result.value for result in spec.results], {})
        for place, (result, value) in enumerate(zip(spec.results, values, strict=True)):
            address = f"outputs[{place}] + rows * {result.width} + columns"
            code.append(f"tl.store({address}, {value}, in_batch & (columns < {result.width}))")
        return source.fill("fxfuse.codegen.router.skeleton", "router", formulas=lines + code)

    def arguments(self, tensors: Sequence[Tensor], outputs: list[Tensor]) -> tuple[dict[str, Any], Sizes]:
        rows, widths = tensors[0].shape[:-1], [tensor.shape[-1] if tensor.dim() else 1 for tensor in tensors]
        arguments = {
            "operands": row.operands(tensors, rows),
            "widths": tuple(map(Constant, widths)),
            "outputs": tuple(outputs),
            "M": rows.numel(),
        }
        return arguments, Sizes(rows.numel(), (self.spec.widest,))

    def programs(self, sizes: Sizes, tile: Tile) -> int:
        return blocks(sizes.rows, tile.m)

    def gpu_tiles(self, sizes: Sizes, gpu: Hardware) -> list[Tile]:
        """A row stays in one warp, so that no step waits at a barrier. The groups of a long row need more registers."""
        n = max(power_of_two(sizes.columns[0]), 32)
        groups = max((step.sizes[-1] for step in self.spec.steps if step.name == "group_scores"), default=1)
        return [Tile(1, n, warps=min(blocks(n * groups, 2048), 16))]

    def interpreter_tile(self, sizes: Sizes) -> Tile:
        return Tile(min(power_of_two(sizes.rows), 64), power_of_two(sizes.columns[0]))

    @property
    def trains_on_reference(self) -> bool:
        return True

    def test_inputs(self, tensors: Sequence[Tensor], random_like: Callable[[Tensor], Tensor]) -> list[Tensor]:
        """Repeats a few rows. Among thousands, some would have two scores so close that rounding decides."""

        def few_rows(tensor: Tensor) -> Tensor:
            drawn = random_like(tensor).flatten(0, -2)
            chosen = drawn[torch.arange(len(drawn), device=drawn.device) % _TEST_ROWS]
            return torch.empty_like(tensor).copy_(chosen.view(tensor.shape))

        return [
            few_rows(tensor) if own.rows else tensor if is_finite(tensor) else random_like(tensor)
            for own, tensor in zip(self.spec.operands, tensors, strict=True)
        ]
