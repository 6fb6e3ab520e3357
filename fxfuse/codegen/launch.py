"""Binds a call's tensors to a kernel's parameters, and gives the grid for a tile.

Kernels take any strides. Grids have one axis, the only one on which CUDA allows more than 65,535 blocks.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fxfuse.codegen.source import Source, generate
from fxfuse.codegen.tiles import Sizes, Tile, dot_size, power_of_two
from fxfuse.ir.expr import operands_in
from fxfuse.ir.specs import AttentionGradSpec, AttentionSpec, HeadsSpec, KernelSpec, MatmulSpec, MergeSpec, RowSpec

_SUMMING_PROGRAMS = 1024  # enough to keep a large GPU's memory busy, and few enough that their shares stay small


@dataclass(frozen=True)
class Call:
    spec: KernelSpec
    source: Source
    tensors: Sequence[Tensor]
    arguments: dict[str, Any]
    outputs: list[Tensor]
    sizes: Sizes

    def programs(self, tile: Tile) -> int:
        if isinstance(self.spec, MergeSpec):
            return self.sizes.batches
        if isinstance(self.spec, AttentionGradSpec):
            return self.sizes.batches * sum(-(-size // tile.m) for size in (self.sizes.rows, *self.sizes.columns))
        across = (
            tile.splits if isinstance(self.spec, AttentionSpec) else sum(-(-n // tile.n) for n in self.sizes.columns)
        )
        down = -(-self.sizes.rows // tile.m)
        if isinstance(self.spec, RowSpec) and self.spec.sums_rows:
            down = min(down, -(-_SUMMING_PROGRAMS // across))
        return self.sizes.batches * down * across

    def keywords(self, tile: Tile) -> dict[str, Any]:
        """Everything that a launch with this tile passes, options included."""
        blocks: dict[str, Any] = {"BLOCK_M": tile.m, "BLOCK_N": tile.n} | ({"BLOCK_K": tile.k} if tile.k else {})
        options = {"num_warps": tile.warps, "num_stages": tile.stages, "enable_fp_fusion": True}
        if isinstance(self.spec, AttentionSpec):
            blocks["SPLITS"] = tile.splits
        elif isinstance(self.spec, MatmulSpec):
            blocks["STAGES"] = tile.stages if tile.m == 1 else None  # a loop with no dot is pipelined only on request
            if self.spec.prologue:  # 16 terms for each thread
                blocks["BLOCK_SUM"] = min(power_of_two(self.sizes.depth[0]), max(512 * tile.warps // tile.m, tile.k))
        if "positions" in self.arguments:  # which turns on `device_assert`, and nothing else
            options.update(debug=True, sanitize_overflow=False)
        if tile.registers and not torch.version.hip:  # ROCm's backend refuses the option
            options["maxnreg"] = tile.registers
        return self.arguments | blocks | options


def bind(
    spec: KernelSpec, tensors: Sequence[Tensor], source: Source | None = None, outputs: list[Tensor] | None = None
) -> Call:
    """No tensor may be empty. A caller that holds the spec's `source` saves looking it up."""
    outputs = outputs or spec.allocate(tensors)
    arguments: dict[str, Any] = {}
    if isinstance(spec, RowSpec):
        _bind_formulas(arguments, "", 0, tensors, outputs, tensors[0].shape[:-1])
        width = tensors[0].shape[-1]
        sizes = Sizes(tensors[0].numel() // width, (width,))
        arguments.update(M=sizes.rows, N=width)
    elif isinstance(spec, MatmulSpec):
        sizes = _bind_matmul(arguments, spec, tensors, outputs)
    elif isinstance(spec, HeadsSpec):
        sizes = _bind_heads(arguments, spec, tensors, outputs[0])
    elif isinstance(spec, MergeSpec):
        sizes = _bind_merge(arguments, tensors)
    elif isinstance(spec, AttentionGradSpec):
        sizes = _bind_attention_grad(arguments, spec, tensors, outputs)
    else:
        sizes = _bind_attention(arguments, spec, tensors, outputs[0])
        arguments.update(partials=None, statistics=outputs[1] if spec.statistics else None)
    return Call(spec, source or generate(spec), tensors, arguments, outputs, sizes)


def bind_splits(call: Call, splits: int) -> tuple[Call, Call]:
    """An attention that leaves a partial result for each split of its keys, and the merge of those."""
    assert isinstance(call.spec, AttentionSpec)
    (out,) = call.outputs
    partials, statistics = (
        out.new_empty((*out.shape[:-1], splits, n), dtype=torch.float32) for n in (out.shape[-1], 2)
    )
    split = replace(call, arguments=call.arguments | {"partials": partials, "statistics": statistics})
    operands = call.spec.operands[: max(operands_in(call.spec.finish), default=0)]
    merge = MergeSpec(call.spec.zero_if_all_masked, call.spec.finish, operands)
    return split, bind(merge, [partials, statistics, *call.spec.split(call.tensors).operands[: len(operands)], out])


def bind_shares(call: Call, tile: Tile) -> tuple[Call, dict[int, Tensor]]:
    """A row kernel that leaves each program's share of its sums over the rows, and those by their output's number."""
    assert isinstance(call.spec, RowSpec)
    (width,) = call.sizes.columns
    count = call.programs(tile) // -(-width // tile.n)
    shares = {i: call.outputs[i].new_empty(count, width) for i, out in enumerate(call.spec.outputs) if not out.rows}
    return replace(call, arguments=call.arguments | {f"out{i}": share for i, share in shares.items()}), shares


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
    arguments: dict[str, Any],
    prefix: str,
    first: int,
    operands: Sequence[Tensor],
    outputs: Sequence[Tensor],
    rows: torch.Size,
) -> None:
    _bind_operands(arguments, prefix, first, operands, rows)
    for index, tensor in enumerate(outputs):
        arguments[f"{prefix}out{index}"] = tensor


def _bind_operands(
    arguments: dict[str, Any], prefix: str, first: int, operands: Sequence[Tensor], rows: torch.Size
) -> None:
    for index, tensor in enumerate(operands, first):
        if tensor.dim() > 1 and tensor.numel() not in (tensor.shape[-1], tensor.shape[-1] * rows.numel()):
            tensor = tensor.expand(*rows, -1)  # it varies along some leading axes only
        _bind_matrix(arguments, f"{prefix}t{index}", tensor)


def _bind_matmul(
    arguments: dict[str, Any], spec: MatmulSpec, tensors: Sequence[Tensor], outputs: Sequence[Tensor]
) -> Sizes:
    inputs, parts = tensors[: spec.inputs], spec.split(tensors)
    for index, x in enumerate(inputs):
        if spec.prologue is None:
            _bind_matrix(arguments, f"x{index}", x)
        else:
            _bind_operands(arguments, "p_", 0, spec.prologue_tensors(tensors), x.shape[:-1])
        arguments[f"K{index}"] = x.shape[-1]
    # Branches choose among their weights' pointers, which must be of one type. Only autocast lets the dtypes differ.
    mixed = len(parts) > 1 and len({weight.dtype for part in parts for weight in part.weights}) > 1
    for b, (branch, part) in enumerate(zip(spec.branches, parts, strict=True)):
        for index, (weight, bias) in enumerate(zip(part.weights, part.biases, strict=True)):
            _bind_matrix(arguments, f"b{b}_w{index}", weight.to(spec.dtype) if mixed else weight)
            if bias is not None:
                arguments[f"b{b}_bias{index}"], arguments[f"b{b}_bias{index}_column"] = bias, bias.stride(0)
        count = len(branch.epilogue.outputs)
        _bind_formulas(arguments, f"b{b}_", branch.accumulators, part.operands, outputs[:count], inputs[0].shape[:-1])
        outputs = outputs[count:]
        arguments[f"N{b}"] = part.weights[0].shape[0]
    rows = inputs[0].numel() // inputs[0].shape[-1]
    arguments.update(M=rows, PRECISION=dot_precision())
    return Sizes(
        rows,
        columns=tuple(part.weights[0].shape[0] for part in parts),
        depth=tuple(x.shape[-1] for x in inputs),
        element_bytes=max(t.element_size() for part in parts for t in (*part.inputs, *part.weights)),
        transposed=parts[0].weights[0].stride(1) != 1,
    )


def _bind_strided(arguments: dict[str, Any], name: str, tensor: Tensor) -> None:
    """As [batch, heads, rows, columns], broadcast along the axes that it lacks."""
    arguments[name] = tensor
    strides = [stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    for axis, stride in zip(("batch", "head", "row", "column"), (0, 0, 0, 0, *strides)[-4:], strict=True):
        arguments[f"{name}_{axis}"] = stride


def _bind_numbered(arguments: dict[str, Any], prefix: str, tensors: Sequence[Tensor], first: int = 0) -> None:
    for index, tensor in enumerate(tensors, first):
        _bind_strided(arguments, f"{prefix}t{index}", tensor)


def _bind_heads(arguments: dict[str, Any], spec: HeadsSpec, tensors: Sequence[Tensor], out: Tensor) -> Sizes:
    _bind_numbered(arguments, "", tensors[: len(spec.formula.tensors)])
    _bind_strided(arguments, "out", out)
    if spec.scatters:
        arguments.update(positions=tensors[-2], positions_row=tensors[-2].stride(0), KEYS=out.shape[-2])
    batch, heads, tokens, _ = (1, 1, *tensors[0].shape)[-4:]
    arguments.update(ROWS=batch * heads * tokens, TOKENS=tokens, HEADS=heads)
    return Sizes(batch * heads * tokens, (spec.formula.width,))


def _bind_merge(arguments: dict[str, Any], tensors: Sequence[Tensor]) -> Sizes:
    partials, statistics, *operands, out = tensors
    _bind_numbered(arguments, "", operands, first=1)
    _bind_strided(arguments, "out", out)
    batch, heads, queries, value = (1, 1, *out.shape)[-4:]
    splits = partials.shape[-2]
    arguments.update(partials=partials, statistics=statistics, QUERIES=queries, HEADS=heads, VALUE=value, SPLITS=splits)
    return Sizes(splits, (value,), batches=batch * heads * queries)


def _bind_attention(arguments: dict[str, Any], spec: AttentionSpec, tensors: Sequence[Tensor], out: Tensor) -> Sizes:
    parts = spec.split(tensors)
    q, k, v = tensors[:3]
    batch, heads, queries, _ = (1, 1, *q.shape)[-4:]
    key_heads, keys, value = (1, *v.shape)[-3:]
    head, group = k.shape[-1], heads // key_heads
    named = {"q": q, "k": k, "v": v, "out": out, "spans": parts.spans}
    if spec.query is not None:
        _bind_numbered(arguments, "q_", parts.query)
        in_slices = spec.key_dtype.itemsize == 4
        named["q"] = q.new_empty((*q.shape[:-1], head), dtype=spec.query.dtype) if in_slices else None
    for name, tensor in named.items():
        if tensor is not None:
            _bind_strided(arguments, name, tensor)
    _bind_numbered(arguments, "", parts.operands, first=1)
    if parts.positions is not None:
        _bind_numbered(arguments, "new_k_", parts.new_key)
        _bind_numbered(arguments, "new_v_", parts.new_value)
        arguments.update(positions=parts.positions, positions_row=parts.positions.stride(0))
        arguments.update(BLOCK_NEW=power_of_two(queries))
    arguments.update(QUERIES=queries, KEYS=keys, KEY_HEADS=key_heads, GROUP=group, HEAD=head, VALUE=value)
    arguments.update(BLOCK_HEAD=dot_size(head), BLOCK_VALUE=dot_size(value), PRECISION=dot_precision())
    element_bytes = max(t.element_size() for t in (q, k, v))
    return Sizes(queries * group, (keys,), (head, value), batch * key_heads, element_bytes)


def _bind_attention_grad(
    arguments: dict[str, Any], spec: AttentionGradSpec, tensors: Sequence[Tensor], outputs: Sequence[Tensor]
) -> Sizes:
    *given, _, statistics, d_out, delta = tensors
    sizes = _bind_attention(arguments, spec.forward, given, d_out)  # the kernel reads the gradient as its `out`
    names = ("statistics", "deltas", "d_q", "d_k", "d_v", *(f"d_t{index}" for index in spec.wanted))
    for name, tensor in zip(names, (statistics, delta, *outputs), strict=True):
        _bind_strided(arguments, name, tensor)
    return sizes
