"""Generates and launches the attention kernel and its backward kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxfuse.codegen import source
from fxfuse.codegen.arguments import WITH_ASSERTS, Constant, Strided, Vector, dot_precision, strided, vector
from fxfuse.codegen.attention import backward, expected, reference, tiles, vendor
from fxfuse.codegen.attention.spec import (
    AttentionGradSpec,
    AttentionSpec,
    AttentionTensors,
    GradientTensors,
    Span,
)
from fxfuse.codegen.heads import kernel as heads
from fxfuse.codegen.kernel import (
    Call,
    Kernel,
    Launcher,
    Run,
    Schedule,
    counters,
    fused,
    kernel_for,
    run_default,
    staged,
    without_autocast,
)
from fxfuse.codegen.row.spec import Operand, RowSpec
from fxfuse.codegen.tiles import Bucket, Hardware, Sizes, Tile, Work, blocks, dot_size, power_of_two
from fxfuse.ir.expr import COLUMN, IN_SPAN, RESULT, WEIGHT, Expr, operand

_MERGED = 32 * 32  # the numbers that a warp loads in one step of the merge


class Shape(NamedTuple):
    """The compile-time sizes of the loop over the keys."""

    head_size: Constant  # the head size of q and k
    value_size: Constant
    head_block: Constant
    value_block: Constant
    keys: Constant  # keys per step; in the backward pass, also queries per step
    slice: Constant  # head columns per step of an fp32 product
    precision: str


class NewTokens(NamedTuple):
    positions: Vector
    key: tuple[Strided, ...]
    value: tuple[Strided, ...]
    block: Constant


class Partials(NamedTuple):
    """The memory in which the splits of the keys meet, and how many pairs and splits one step of the merge loads."""

    sums: Tensor  # not yet normalised
    statistics: Tensor  # their peaks and totals
    counters: Tensor
    pairs: Constant
    step: Constant


class GradientInputs(NamedTuple):
    q: Strided
    k: Strided
    v: Strided
    d_out: Strided
    statistics: Strided
    delta: Strided
    operands: tuple[Strided, ...]


class AttentionKernel(Kernel[AttentionSpec]):
    def reference(self, tensors: Sequence[Tensor], *, exact: bool = False) -> list[Tensor]:
        with without_autocast(tensors[0]):
            return reference.attention(self.spec, tensors, exact=exact)

    def generate(self) -> source.Source:
        spec, variables = self.spec, _variables(self.spec.operands)
        formulas = zip(("query_formula", "key_formula", "value_formula"), (spec.query, *(spec.new or ())), strict=False)
        # Pipelining the edge tiles pays only if they load a mask that varies by query, when there may be many of them.
        pipelines_edges = spec.solid_score is not None and any(each.rows for each in spec.operands)
        return source.fill(
            "fxfuse.codegen.attention.skeleton",
            "attention",
            IN_SLICES=spec.key_dtype.itemsize == 4,
            HAS_WEIGHT=spec.weight != WEIGHT,
            LOG_SUM_EXP=spec.statistics == "log-sum-exp",
            EDGE_STAGES=None if pipelines_edges else 1,
            weighted=source.returning([spec.weight], variables),
            finish=source.returning([spec.finish], variables),
            epilogue=_epilogue(spec.epilogue) if spec.epilogue else ["return v0"],
            **_shared_with_backward(spec),
            **{name: heads.code(formula) for name, formula in formulas if formula},
        )

    def arguments(self, tensors: Sequence[Tensor], outputs: list[Tensor]) -> tuple[dict[str, Any], Sizes]:
        spec, named = self.spec, self.spec.split(tensors)
        arguments, sizes = _bind_sizes(named)
        arguments.update(
            q=strided(named.q),
            k=strided(named.k),
            v=strided(named.v),
            operands=_all_strided(named.operands),
            gates=_all_strided(named.gates),
            query=None,
            new=None,
            out=strided(outputs[0]),
            partials=None,
            statistics=outputs[1] if spec.statistics else None,
        )
        if spec.query is not None:
            arguments.update(q=None, query=_all_strided([named.q, *named.tables]))
            if spec.key_dtype.itemsize == 4:
                arguments["q"] = strided(
                    named.q.new_empty((*named.q.shape[:-1], sizes.depth[0]), dtype=spec.query.dtype)
                )
        if named.positions is not None:
            block = Constant(power_of_two(arguments["QUERIES"]))
            new = NewTokens(vector(named.positions), _all_strided(named.new_key), _all_strided(named.new_value), block)
            arguments.update(WITH_ASSERTS, new=new)
        return arguments, sizes

    def constants(self, sizes: Sizes, tile: Tile) -> dict[str, Any]:
        splitting = {"splits": tile.splits, "least": tiles.least_steps(sizes, tile)}
        return {
            "BLOCK_M": tile.m,
            "SHAPE": _shape(sizes, tile),
            "DECODES": sizes.rows <= tiles.DECODE_PAIRS,
            **splitting,
        }

    def programs(self, sizes: Sizes, tile: Tile) -> int:
        return sizes.batches * blocks(sizes.rows, tile.m) * tile.splits

    def gpu_tiles(self, sizes: Sizes, gpu: Hardware) -> list[Tile]:
        return tiles.for_gpu(self.spec, sizes, gpu)

    def interpreter_tile(self, sizes: Sizes) -> Tile:
        return tiles.for_interpreter(self.spec, sizes)

    def launch(self, device: Launcher, call: Call, tile: Tile) -> None:
        if tile.splits > 1:
            (out,), sizes = call.outputs, call.sizes
            sums = out.new_empty((*out.shape[:-1], tile.splits, out.shape[-1]), dtype=torch.float32)
            statistics = out.new_empty((*out.shape[:-1], tile.splits, 2), dtype=torch.float32)
            pairs = min(power_of_two(sizes.rows), tile.m)
            step = min(max(_MERGED * tile.warps // (pairs * dot_size(sizes.depth[1])), 1), 8)
            arrivals = counters(out, call.programs(tile) // tile.splits)
            partials = Partials(sums, statistics, arrivals, Constant(pairs), Constant(step))
            call = replace(call, arguments=call.arguments | {"partials": partials})
        device.launch(self.source, call, tile)

    def schedules(self, call: Call, offered: Sequence[Tile]) -> list[Schedule]:
        """Stages the cache write separately if the queries span several tiles, which would need each other's keys."""
        rows = call.sizes.rows if self.spec.new else 0
        return [fused(t) if rows <= min(t.m, tiles.DECODE_PAIRS) else staged(t, _write_cache) for t in offered]

    def vendor_schedules(self, call: Call) -> list[Schedule]:
        if self.spec.statistics:
            return vendor.for_training(self.spec, call.tensors, backward=False)
        return vendor.for_inference(self.spec, call.tensors)

    def with_gradients(self, run: Run, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [backward.attention(run, self.spec, tensors)]

    @property
    def trains_on_reference(self) -> bool:
        return self.spec.finish == RESULT  # the reference then calls SDPA where possible

    def bucket(self, call: Call) -> Bucket:
        return super().bucket(call)._replace(columns=(power_of_two(call.sizes.columns[0]),), precision=dot_precision())

    def family(self, bucket: Bucket) -> Hashable:
        return super().family(bucket._replace(columns=())), bucket.rows <= tiles.DECODE_PAIRS

    def work(self, sizes: Sizes, tile: Tile) -> Work:
        return tiles.work(sizes, tile)

    def test_inputs(self, tensors: Sequence[Tensor], random_like: Callable[[Tensor], Tensor]) -> list[Tensor]:
        named = vendor.with_padding(self.spec, self.spec.split(tensors))
        return replace(named, q=random_like(named.q), k=random_like(named.k), v=random_like(named.v)).flat()

    def expected(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return expected.attention(self.spec, tensors)

    def timed_call(self, call: Call) -> Call:
        """Times a decode step on ragged rows that fill up to 3/4 of the cache, since it serves a whole generation."""
        named = self.spec.split(call.tensors)
        if named.spans is None or self.spec.statistics or call.sizes.rows > tiles.DECODE_PAIRS:
            return call
        end, batch = blocks(3 * named.k.shape[-2], 4), (1, 1, 1, *named.spans.shape)[-4]
        spans = named.spans.new_tensor([[end * row // batch, end, Span.SOLID] for row in range(batch)])
        spans = spans.view(batch, 1, 1, 3) if batch > 1 else spans[0]
        return self.bind(replace(named, spans=spans.expand_as(named.spans).contiguous()).flat())

    @property
    def product_dtype(self) -> torch.dtype:
        return self.spec.dtype


class AttentionGradKernel(Kernel[AttentionGradSpec]):
    def reference(self, tensors: Sequence[Tensor], *, exact: bool = False) -> list[Tensor]:
        with without_autocast(tensors[0]):
            return reference.attention_grad(self.spec, tensors)

    def generate(self) -> source.Source:
        forward, variables = self.spec.forward, _variables(self.spec.forward.operands)
        solid_score, _ = _without_scale(forward)
        return source.fill(
            "fxfuse.codegen.attention.gradient_skeleton",
            "attention_grad",
            SOLID_IS_NORMALISED=forward.statistics == "log-sum-exp" and solid_score == operand(0),
            derivatives=source.returning(self.spec.formulas, variables),
            solid_derivatives=source.returning(self.spec.derivatives(solid_score), variables),
            **_shared_with_backward(forward),
        )

    def arguments(self, tensors: Sequence[Tensor], outputs: list[Tensor]) -> tuple[dict[str, Any], Sizes]:
        named, forward = self.spec.split(tensors), self.spec.split(tensors).forward
        arguments, sizes = _bind_sizes(forward)
        read = _all_strided([forward.q, forward.k, forward.v, named.d_out])
        # Each thread loads these for many queries, and with constant strides needs only one address for them.
        by_query = (strided(tensor) for tensor in (named.statistics, named.delta))
        read += tuple(each._replace(row=Constant(each.row), column=Constant(each.column)) for each in by_query)
        arguments["SPAN_HEADS"] = arguments["GROUP"] if forward.spans is not None and arguments["spans"].head else 1
        d_q, d_k, d_v, *d_operands = _all_strided(outputs)
        inputs = GradientInputs._make([*read, _all_strided(forward.operands)])
        return arguments | {"t": inputs, "d_q": d_q, "d_k": d_k, "d_v": d_v, "d_operands": tuple(d_operands)}, sizes

    def constants(self, sizes: Sizes, tile: Tile) -> dict[str, Any]:
        return {"BLOCK_M": tile.m, "SHAPE": _shape(sizes, tile)}

    def programs(self, sizes: Sizes, tile: Tile) -> int:
        return sizes.batches * (blocks(sizes.rows, tile.m) + blocks(sizes.columns[0], tile.m))

    def gpu_tiles(self, sizes: Sizes, gpu: Hardware) -> list[Tile]:
        return tiles.backward_for_gpu(self.spec.forward, sizes, gpu)

    def interpreter_tile(self, sizes: Sizes) -> Tile:
        block = min(dot_size(max(sizes.rows, sizes.columns[0])), 256)
        return Tile(block, block)

    def vendor_schedules(self, call: Call) -> list[Schedule]:
        return vendor.for_training(self.spec.forward, call.tensors, backward=True) if self.spec.plain_delta else []

    def bucket(self, call: Call) -> Bucket:
        return kernel_for(self.spec.forward).bucket(call)

    def family(self, bucket: Bucket) -> Hashable:
        return kernel_for(self.spec.forward).family(bucket)

    def test_inputs(self, tensors: Sequence[Tensor], random_like: Callable[[Tensor], Tensor]) -> list[Tensor]:
        """Returns random inputs, with the forward results and `delta` recomputed to match them."""
        named, forward = self.spec.split(tensors), kernel_for(self.spec.forward)
        given, d_out = forward.test_inputs(named.forward.flat(), random_like), random_like(named.d_out)
        out, statistics = forward.expected(given)
        delta = (out.float() * d_out).sum(-1, keepdim=True)
        return GradientTensors(self.spec.forward.split(given), out, statistics, d_out, delta).flat()

    def expected(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return expected.attention_grad(self.spec, tensors)

    @property
    def product_dtype(self) -> torch.dtype:
        return self.spec.forward.dtype


def _variables(operands: Sequence[Operand]) -> dict[str, str]:
    """Returns the Triton code that computes each variable of the generated functions."""
    variables = {
        IN_SPAN.name: "(keys.to(tl.int32) >= span[0]) & (keys.to(tl.int32) < span[1])",
        COLUMN.name: "keys.to(tl.int32)",
    }
    for place, each in enumerate(operands):
        tensor = f"operands[{place}]"
        address = f"at({tensor}, rows)" if each.rows else f"{tensor}.pointer + rows.batch * {tensor}.batch"
        masks = ["rows.inside"] if each.rows else []
        if each.columns:
            address += f" + keys * {tensor}.column"
            masks.append("in_keys")
        variables[operand(place + 1).name] = source.load(address, masks, each.dtype)
    return variables


def _epilogue(spec: RowSpec) -> list[str]:
    variables = {}
    for place, each in enumerate(spec.operands[1:]):
        block = "SIZE, v0.shape[1]" if each.columns else "1, 1"
        variables[operand(place + 1).name] = source.as_value(f"load_rows(gates[{place}], rows, {block})", each.dtype)
    return source.returning([spec.outputs[0].value], variables)


def _without_scale(spec: AttentionSpec) -> tuple[Expr, float]:
    """Splits off a solid score's last factor if it is a positive constant, which a kernel can fold into other steps."""
    score = spec.solid_score or spec.score
    if score.op == "mul" and score.args[1].op == "constant" and 1e-30 < score.args[1].value <= 1:
        return score.args[0], score.args[1].value
    return score, 1.0


def _shared_with_backward(spec: AttentionSpec) -> dict[str, Any]:
    variables, (solid_score, scale) = _variables(spec.operands), _without_scale(spec)
    return {
        "KEY_DTYPE": spec.key_dtype,
        "DTYPE": spec.dtype,
        "CAUSAL": spec.causal,
        "ZERO_IF_ALL_MASKED": spec.zero_if_all_masked,
        "SOLID": Span.SOLID.value,
        "UNSURE": Span.UNSURE.value,
        "SCALE": scale,
        "score": source.returning([spec.score], variables),
        "solid_score": source.returning([solid_score], variables),
    }


def _bind_sizes(named: AttentionTensors[Tensor]) -> tuple[dict[str, Any], Sizes]:
    """Returns the arguments and sizes that the forward and backward kernels share."""
    batch, heads, queries, _ = (1, 1, *named.q.shape)[-4:]
    key_heads, keys, value = (1, *named.v.shape)[-3:]
    group, element_bytes = heads // key_heads, max(t.element_size() for t in (named.q, named.k, named.v))
    spans = None if named.spans is None else strided(named.spans)
    arguments = {"spans": spans, "QUERIES": queries, "KEYS": keys, "KEY_HEADS": key_heads, "GROUP": group}
    return arguments, Sizes(queries * group, (keys,), (named.k.shape[-1], value), batch * key_heads, element_bytes)


def _shape(sizes: Sizes, tile: Tile) -> Shape:
    head, value = sizes.depth
    numbers = (head, value, dot_size(head), dot_size(value), tile.n, tile.k)
    return Shape._make([*map(Constant, numbers), dot_precision()])


def _all_strided(tensors: Sequence[Tensor]) -> tuple[Strided, ...]:
    return tuple(map(strided, tensors))


def _write_cache(device: Launcher, call: Call) -> tuple[AttentionSpec, Sequence[Tensor]]:
    return reference.write_cache(functools.partial(run_default, device), call.spec, call.tensors)
