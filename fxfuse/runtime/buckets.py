"""Which calls of a kernel share one choice of schedule."""

from __future__ import annotations

from typing import NamedTuple

from fxfuse.codegen.launch import Call
from fxfuse.codegen.matmul.packed import adjacency
from fxfuse.codegen.tiles import power_of_two
from fxfuse.ir.specs import AttentionGradSpec, AttentionSpec, MatmulSpec


class Bucket(NamedTuple):
    """Part of a key on disk, so it holds only numbers and text that are the same in every process."""

    batches: int
    rows: int
    columns: tuple[int, ...]
    depth: tuple[int, ...]
    unit_strides: tuple[bool, ...]  # for each tensor, along its last axis
    element_bytes: int
    precision: str | None
    packed: tuple[int, ...]

    def __str__(self) -> str:
        """Such as `16 x 2048+512+512 x 2048`: any batches, then rows, columns and depth."""
        batches = (self.batches,) if self.batches > 1 else ()
        axes = (batches, (self.rows,), self.columns, self.depth)
        return " x ".join("+".join(map(str, sizes)) for sizes in axes if sizes) + (", packed" if self.packed else "")


def bucket(call: Call) -> Bucket:
    """Batch sizes and lengths count only to the next power of two."""
    sizes, spec = call.sizes, call.spec
    return Bucket(
        power_of_two(sizes.batches),
        power_of_two(sizes.rows),
        (power_of_two(sizes.columns[0]),) if isinstance(spec, AttentionSpec | AttentionGradSpec) else sizes.columns,
        tuple(map(power_of_two, sizes.depth)) if isinstance(spec, MatmulSpec) and spec.any_depth else sizes.depth,
        tuple(tensor.stride()[-1:] == (1,) for tensor in call.tensors),
        sizes.element_bytes,
        call.arguments.get("PRECISION"),
        adjacency(call.spec, call.tensors),
    )
