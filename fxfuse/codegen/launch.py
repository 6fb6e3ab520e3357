"""Binds a call's tensors to a kernel's parameters, and gives the grid for a tile.

Kernels take any strides. Grids have one axis, the only one on which CUDA allows more than 65,535 blocks.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fxfuse.codegen.source import Source, generate
from fxfuse.codegen.tiles import Sizes, Tile, dot_size
from fxfuse.ir.specs import AttentionSpec, MatmulSpec, RowSpec, Spec


@dataclass(frozen=True)
class Call:
    spec: Spec
    source: Source
    tensors: Sequence[Tensor]
    arguments: dict[str, Any]
    outputs: list[Tensor]
    sizes: Sizes

    def programs(self, tile: Tile) -> int:
        across = 1 if isinstance(self.spec, AttentionSpec) else sum(-(-n // tile.n) for n in self.sizes.columns)
        return self.sizes.batches * -(-self.sizes.rows // tile.m) * across

    def keywords(self, tile: Tile) -> dict[str, Any]:
        """Everything that a launch with this tile passes, options included."""
        blocks = {"BLOCK_M": tile.m, "BLOCK_N": tile.n} | ({"BLOCK_K": tile.k} if tile.k else {})
        options = {"num_warps": tile.warps, "num_stages": tile.stages, "enable_fp_fusion": True}
        if tile.registers and not torch.version.hip:  # ROCm's backend refuses the option
            options["maxnreg"] = tile.registers
        return self.arguments | blocks | options


def bind(spec: Spec, tensors: Sequence[Tensor], source: Source | None = None) -> Call:
    """Allocates the outputs. No tensor may be empty. A caller that holds the spec's `source` saves looking it up."""
    outputs = spec.allocate(tensors)
    arguments: dict[str, Any] = {}
    if isinstance(spec, RowSpec):
        _bind_formulas(arguments, "", 0, tensors, outputs)
        width = tensors[0].shape[-1]
        sizes = Sizes(tensors[0].numel() // width, (width,))
        arguments.update(M=sizes.rows, N=width)
    elif isinstance(spec, MatmulSpec):
        sizes = _bind_matmul(arguments, spec, tensors, outputs)
    else:
        sizes = _bind_attention(arguments, tensors, outputs[0])
    return Call(spec, source or generate(spec), tensors, arguments, outputs, sizes)


def dot_precision() -> str:
    """Triton's default for fp32 is TF32, which only torch's own setting may allow."""
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"


def _bind_matrix(arguments: dict[str, Any], name: str, tensor: Tensor) -> None:
    """Leading axes fold into one. That copies only a tensor whose rows are unevenly spaced."""
    if tensor.dim() != 2:
        tensor = tensor.reshape(-1, tensor.shape[-1] if tensor.dim() else 1)
    arguments[name] = tensor
    arguments[f"{name}_row"], arguments[f"{name}_column"] = tensor.stride()


def _bind_formulas(
    arguments: dict[str, Any], prefix: str, first: int, operands: Sequence[Tensor], outputs: Sequence[Tensor]
) -> None:
    rows = outputs[0].shape[:-1]
    for index, tensor in enumerate(operands, first):
        if tensor.dim() > 1 and tensor.numel() not in (tensor.shape[-1], tensor.shape[-1] * rows.numel()):
            tensor = tensor.expand(*rows, -1)  # it varies along some leading axes only
        _bind_matrix(arguments, f"{prefix}t{index}", tensor)
    for index, tensor in enumerate(outputs):
        arguments[f"{prefix}out{index}"] = tensor


def _bind_matmul(
    arguments: dict[str, Any], spec: MatmulSpec, tensors: Sequence[Tensor], outputs: Sequence[Tensor]
) -> Sizes:
    inputs, parts = tensors[: spec.inputs], spec.split(tensors)
    for index, x in enumerate(inputs):
        _bind_matrix(arguments, f"x{index}", x)
        arguments[f"K{index}"] = x.shape[-1]
    # Branches choose among their weights' pointers, which must be of one type. Only autocast lets the dtypes differ.
    mixed = len(parts) > 1 and len({weight.dtype for part in parts for weight in part.weights}) > 1
    for b, (branch, part) in enumerate(zip(spec.branches, parts, strict=True)):
        for index, (weight, bias) in enumerate(zip(part.weights, part.biases, strict=True)):
            _bind_matrix(arguments, f"b{b}_w{index}", weight.to(spec.dtype) if mixed else weight)
            if bias is not None:
                arguments[f"b{b}_bias{index}"], arguments[f"b{b}_bias{index}_column"] = bias, bias.stride(0)
        count = len(branch.epilogue.outputs)
        _bind_formulas(arguments, f"b{b}_", len(part.weights), part.operands, outputs[:count])
        outputs = outputs[count:]
        arguments[f"N{b}"] = part.weights[0].shape[0]
    rows = inputs[0].numel() // inputs[0].shape[-1]
    arguments.update(M=rows, PRECISION=dot_precision())
    return Sizes(
        rows,
        columns=tuple(part.weights[0].shape[0] for part in parts),
        depth=tuple(x.shape[-1] for x in inputs),
        element_bytes=max(t.element_size() for part in parts for t in (*part.inputs, *part.weights)),
    )


def _bind_attention(arguments: dict[str, Any], tensors: Sequence[Tensor], out: Tensor) -> Sizes:
    q, k, v, *operands = tensors
    named = {"q": q, "k": k, "v": v, "out": out} | {f"t{index}": t for index, t in enumerate(operands, 1)}
    for name, tensor in named.items():
        arguments[name] = tensor
        strides = [stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
        for axis, stride in zip(("batch", "head", "row", "column"), (0, 0, 0, 0, *strides)[-4:], strict=True):
            arguments[f"{name}_{axis}"] = stride
    batch, heads, queries, head = (1, 1, *q.shape)[-4:]
    key_heads, keys, value = (1, *v.shape)[-3:]
    group = heads // key_heads
    arguments.update(QUERIES=queries, KEYS=keys, KEY_HEADS=key_heads, GROUP=group, HEAD=head, VALUE=value)
    arguments.update(BLOCK_VALUE=dot_size(value), PRECISION=dot_precision())
    element_bytes = max(t.element_size() for t in (q, k, v))
    return Sizes(queries * group, (keys,), (head, value), batch * key_heads, element_bytes)
