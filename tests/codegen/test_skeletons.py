"""Each skeleton in the interpreter, with the GPU's own tiles, on sizes that those do not divide."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fxfuse.codegen.kernel import bind, fused, kernel_for, reference
from fxfuse.codegen.row.spec import Operand, Output, RowSpec
from fxfuse.codegen.tiles import Tile
from fxfuse.ir.expr import apply, number, operand, row_sum, where
from fxfuse.ir.limits import FLOATS
from fxfuse.runtime.accuracy import relative_error
from fxfuse.runtime.offline import TARGETS
from tests.codegen import specs
from tests.codegen.specs import V0
from tests.watched import Watched

pytestmark = pytest.mark.oldest

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
# Half precision may differ from the fp32 yardstick by one rounding.
TOLERANCES = {F32: 1e-5, F16: 2**-10, BF16: 2**-7, torch.bool: 0.0}
BOOL_MASK = Operand(torch.bool)
every_dtype = pytest.mark.parametrize("dtype", FLOATS, ids=str)
quick = settings(max_examples=12, deadline=None, derandomize=True, database=None)


def randn(*shape, dtype=F32):
    return torch.randn(shape).to(dtype)


def launch(spec, tensors, tile):
    call, device = bind(spec, tensors), Watched()
    for output in call.outputs:
        output.fill_(12345.0)
    fused(tile).run(device, call)
    assert sum(touched.size for *_, touched in device.launched) > sum(output.numel() for output in call.outputs)
    return call.outputs


def check(spec, tensors, tiles=slice(1)):
    """With a slice of the H100's candidates, the default alone if none is given, or with a list of tiles."""
    if isinstance(tiles, slice):
        offered = kernel_for(spec).gpu_tiles(bind(spec, tensors).sizes, TARGETS["sm_90"])[tiles]
        tiles = {
            (t.m, t.n, t.k, t.splits, t.persistent): t for t in offered
        }.values()  # the interpreter ignores the rest
    expected = reference(spec, tensors, exact=True)
    for tile in tiles:
        outputs = launch(spec, tensors, tile)
        for got, want in zip(outputs, expected, strict=True):
            assert (got.shape, got.dtype) == (want.shape, want.dtype)
            for test in (torch.isnan, torch.isposinf, torch.isneginf):
                assert torch.equal(test(got), test(want)), tile
            assert relative_error(got, want) <= TOLERANCES[got.dtype], tile
    return outputs


EVERY_TILE = slice(None)


def test_the_watcher_catches_a_read_past_the_end():
    spec = specs.matmul(F32, specs.linear(F32))
    with pytest.raises(Exception, match="out of bounds"):
        launch(spec, [randn(3, 8), randn(5, 8), randn(5)[:4]], Tile(16, 16, 16))


class TestRow:
    @every_dtype
    @pytest.mark.parametrize(("rows", "width"), [(1, 1), (19, 100), (3, 1030)])
    def test_norm_with_a_sum_and_one_output_a_row(self, dtype, rows, width):
        tensors = [randn(*shape, dtype=dtype) for shape in [(rows, width)] * 2 + [(width,)] * 2]
        check(specs.add_and_layer_norm(dtype), tensors)

    def test_strided_operands(self):
        tensors = [randn(2, 9, 74)[:, 1::3, ::2], randn(37, 3, 2).permute(2, 1, 0), randn(111)[::3], randn(1, 1, 37)]
        check(specs.add_and_layer_norm(F32), tensors)

    def test_nan_stays_in_its_row(self):
        x = randn(5, 20)
        x[2, 7] = math.nan
        normed, *_ = check(specs.add_and_layer_norm(F32), [x, randn(5, 20), randn(20), randn(20)])
        assert normed.isnan().all(1).tolist() == [False, False, True, False, False]

    def test_operands_of_every_kind_broadcast(self):
        keep, count = operand(1, torch.bool), operand(2)
        operands = (
            Operand(F32),
            BOOL_MASK,
            Operand(torch.int64, columns=False),
            Operand(F16, rows=False, columns=False),
        )
        value = where(keep, V0 * count, operand(3))
        spec = RowSpec(operands, (Output(value, F32), Output(value > 0.0, torch.bool)))
        check(spec, [randn(2, 3, 1100), randn(2, 1, 1100) > 0, torch.randint(9, (2, 3, 1)), randn(dtype=F16)])

    @pytest.mark.parametrize("name", sorted(specs.OF_TWO_OPERANDS))
    def test_a_primitive_agrees_with_torch_element_by_element(self, name):
        points = [-math.inf, -90.0, -3.3, -1.0, -0.049, -1e-6, 0.0, 1e-6, 0.029, 0.051, 1.0, 2.7, 80.0, math.inf]
        x = torch.tensor([*points, math.nan])
        value = specs.primitive(name)
        spec = RowSpec((Operand(F32),) * 2, (Output(number(value), F32, columns=name != "row_sum"),))
        tensors = [x[:, None].expand(15, 15), x.expand(15, 15)]
        (got,) = check(spec, tensors)
        torch.testing.assert_close(got, reference(spec, tensors)[0], rtol=1e-5, atol=0, equal_nan=True)

    @pytest.mark.parametrize("constant", [1e-40, -math.inf, torch.finfo(F32).min, 1e39])
    def test_extreme_constants(self, constant):
        values = (V0 * constant, where(V0 > 0.0, constant, V0), apply("abs", constant))
        check(RowSpec((Operand(F32),), tuple(Output(value, F32) for value in values)), [torch.tensor([[2.0, -0.5]])])

    @quick
    @given(st.integers(1, 40), st.integers(1, 300), st.sampled_from(FLOATS))
    def test_any_shape(self, rows, width, dtype):
        x = randn(width, rows, dtype=dtype).T
        check(RowSpec((Operand(dtype),), (Output(V0 * row_sum(V0 * V0), dtype),)), [x])


class TestMatmul:
    @pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
    @pytest.mark.parametrize("rows", [1, 17, 70, 131])
    def test_every_tile(self, dtype, rows):
        depth = 37 if dtype == F32 else 270
        tensors = [randn(*shape, dtype=dtype) for shape in ((rows, depth), (70, depth), (70,))]
        check(specs.matmul(dtype, specs.linear(dtype)), tensors, EVERY_TILE)

    @every_dtype
    def test_branches_of_different_widths_and_layouts(self, dtype):
        spec = specs.matmul(
            dtype, specs.linear(dtype), specs.gated(dtype), specs.linear(dtype, False), specs.linear(dtype)
        )
        weights = [(33, 40), (33,), (70, 40), (70, 40), (1, 40), (32, 40), (32,)]
        tensors = [randn(*shape, dtype=dtype) for shape in [(2, 5, 40), *weights]]
        tensors[3] = tensors[3].T.contiguous().T
        assert len(check(spec, tensors)) == 4

    @every_dtype
    def test_two_inputs_summed_with_a_residual(self, dtype):
        shapes = ((35, 24), (35, 70), (50, 24), (50, 70), (50,), (35, 50))
        check(specs.matmul(dtype, specs.summed(dtype)), [randn(*shape, dtype=dtype) for shape in shapes])

    @pytest.mark.parametrize(("rows", "depth"), [(1, 2100), (5, 300)])
    def test_a_prologue_over_several_steps_in_depth(self, rows, depth):
        norm = specs.add_and_layer_norm(BF16)
        spec = replace(specs.matmul(BF16, specs.gated(BF16)), prologue=replace(norm, outputs=norm.outputs[:1]))
        shapes = ((rows, depth), (17, depth), (17, depth), (rows, depth), (depth,), (depth,))
        x, gate, *rest = (randn(*shape, dtype=BF16) for shape in shapes)
        for weight in (gate, gate.T.contiguous().T):
            check(spec, [x + 30.0, weight, *rest], EVERY_TILE)

    def test_strided_inputs(self):
        tensors = [randn(66, 9).T[:, ::2], randn(33, 45)[:, 3:23].T, randn(40)[::2]]
        check(specs.matmul(F32, specs.linear(F32)), tensors)

    def test_fp32_factors_are_rounded_as_under_autocast(self):
        check(specs.matmul(BF16, specs.linear(BF16, False)), [randn(5, 40), randn(9, 40)])

    def test_sibling_weights_of_different_dtypes(self):
        spec = specs.matmul(BF16, specs.linear(BF16, False), specs.linear(BF16, False))
        check(spec, [randn(5, 40), randn(9, 40), randn(9, 40, dtype=BF16)])

    def test_the_last_band_of_row_tiles_may_be_short(self):
        check(specs.matmul(F32, specs.linear(F32, False)), [randn(165, 16), randn(20, 16)], [Tile(16, 16, 16)])

    def test_nan_and_infinity_reach_only_their_row_and_column(self):
        x, weight = randn(5, 20), randn(7, 20)
        x[1, 19], weight[6, 0] = math.nan, math.inf
        (out,) = check(specs.matmul(F32, specs.linear(F32, False)), [x, weight])
        assert out.isfinite().sum() == 4 * 6

    @quick
    @given(st.integers(1, 140), st.integers(1, 70), st.integers(1, 70), st.sampled_from(FLOATS), st.booleans())
    def test_any_shape(self, rows, width, depth, dtype, transposed):
        weight = randn(depth, width, dtype=dtype).T if transposed else randn(width, depth, dtype=dtype)
        tensors = [randn(rows, depth, dtype=dtype), weight, randn(width, dtype=dtype)]
        check(specs.matmul(dtype, specs.linear(dtype)), tensors)


def factors(dtype, queries, keys, *, batch=1, heads=1, key_heads=1, head=24, value=None):
    """q lies in memory as a projection leaves it."""
    q = randn(batch, queries, heads, head, dtype=dtype).transpose(1, 2)
    return [q, *(randn(batch, key_heads, keys, size, dtype=dtype) for size in (head, value or head))]


class TestAttention:
    @pytest.mark.parametrize(
        ("dtype", "queries", "head"), [(F32, 70, 24), (F16, 5, 24), (BF16, 131, 24), (F16, 131, 80), (BF16, 70, 136)]
    )
    def test_every_tile(self, dtype, queries, head):
        spec = specs.attention(dtype, BOOL_MASK, causal=True, zero_if_all_masked=True)
        check(spec, [*factors(dtype, queries, queries + 9, head=head), randn(queries, queries + 9) > -1], EVERY_TILE)

    @every_dtype
    @pytest.mark.parametrize(("queries", "keys"), [(1, 70), (23, 70), (45, 7), (3, 1)])
    def test_causal_with_grouped_heads_and_unequal_lengths(self, dtype, queries, keys):
        spec = specs.attention(dtype, causal=True, heads_inner=True)
        (out,) = check(spec, factors(dtype, queries, keys, heads=6, key_heads=2, value=10))
        assert out.transpose(1, 2).is_contiguous()

    @pytest.mark.parametrize("shape", [(2, 4, 5, 37), (2, 1, 1, 37), (1, 4, 1, 37), (5, 37), (5, 1)], ids=str)
    def test_a_bias_broadcasts(self, shape):
        bias = Operand(F32, rows=math.prod(shape[-3:-1]) > 1, columns=shape[-1] > 1)
        check(specs.attention(F32, bias), [*factors(F32, 5, 37, batch=2, heads=4, key_heads=2), randn(*shape)])

    @pytest.mark.parametrize("leading", [(), (3,)], ids=str)
    def test_leading_axes_may_be_absent_and_keys_transposed(self, leading):
        tensors = [randn(*leading, 5, 40)[..., ::2], randn(*leading, 20, 37).mT, randn(*leading, 12, 37).mT]
        check(specs.attention(F32), tensors)

    def test_half_values_with_fp32_keys(self):
        q, k, v = factors(F32, 9, 37, head=40)
        check(specs.attention(F16, key_dtype=F32), [q, k, v.half()])

    def test_a_soft_cap(self):
        check(replace(specs.attention(F32), score=apply("tanh", V0 / 5.0) * 5.0), factors(F32, 9, 37))

    @pytest.mark.parametrize(
        ("fill", "zero", "expected"),
        [
            (-math.inf, True, torch.zeros_like),
            (-math.inf, False, lambda mean: mean * math.nan),
            (torch.finfo(F32).min, False, lambda mean: mean),
        ],
        ids=["sdpa gives zeros", "softmax gives nan", "the minimum gives the mean"],
    )
    def test_a_fully_masked_row(self, fill, zero, expected):
        mask = torch.ones(5, 70, dtype=torch.bool)
        mask[2], mask[3, :66] = False, False
        q, k, v = factors(F32, 5, 70)
        (out,) = check(specs.attention(F32, BOOL_MASK, fill, zero_if_all_masked=zero), [q, k, v, mask])
        torch.testing.assert_close(out[0, 0, 2], expected(v[0, 0].mean(0)), equal_nan=True)

    @pytest.mark.parametrize(("place", "count"), [(0, 24), (1, 5 * 24), (2, 5)], ids=["q", "k", "v"])
    def test_nan_spreads_as_in_torch(self, place, count):
        tensors = factors(F32, 5, 70, heads=2, key_heads=2)
        tensors[place][0, 1, 3, 2] = math.nan
        (out,) = check(specs.attention(F32, zero_if_all_masked=True), tensors)
        assert out.isnan().sum() == count

    def test_the_interpreters_own_tile(self):
        for dtype in (F32, BF16):
            spec, tensors = specs.attention(dtype, causal=True), factors(dtype, 260, 270)
            check(spec, tensors, [kernel_for(spec).interpreter_tile(bind(spec, tensors).sizes)])

    @quick
    @given(*[st.integers(1, most) for most in (40, 80, 3, 40)], st.sampled_from(FLOATS), st.booleans())
    def test_any_shape(self, queries, keys, group, head, dtype, causal):
        spec = specs.attention(dtype, causal=causal)
        check(spec, factors(dtype, queries, keys, heads=group, head=head))
