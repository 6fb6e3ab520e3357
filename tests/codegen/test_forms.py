"""The forms that a kernel takes on a GPU, in the interpreter: split, persistent, for one row, and skipping rows."""

import math
import random
from dataclasses import replace

import pytest
import torch
from triton.runtime.interpreter import InterpreterBuilder

from fxfuse.codegen.attention.spec import Span
from fxfuse.codegen.kernel import bind, fused, kernel_for, reference
from fxfuse.codegen.matmul import kernel as matmul_kernel
from fxfuse.codegen.matmul.scaled import Scaled, rescaled
from fxfuse.codegen.tiles import Tile
from fxfuse.ir.expr import IN_SPAN, where
from fxfuse.ir.limits import FP8
from fxfuse.runtime.accuracy import relative_error
from fxfuse.runtime.tuning import tuner
from tests.codegen import specs
from tests.codegen.test_skeletons import BF16, F16, F32, TOLERANCES, check, factors, randn
from tests.watched import Watched, times_touched

pytestmark = pytest.mark.oldest


@pytest.fixture
def repeats(monkeypatch):
    """Checks a tile, and that its bits depend neither on the programs' order nor on what the scratch memory held."""

    def check_twice(spec, tensors, tile):
        first = check(spec, tensors, [tile])
        order = list(range(bind(spec, tensors).programs(tile)))
        random.Random(0).shuffle(order)
        stock, made = InterpreterBuilder.set_grid_idx, []

        def dirty(like, count, dtype):
            made.append(torch.randint(-(2**63), 2**63 - 1, (count,), dtype=dtype))
            return made[-1]

        with monkeypatch.context() as patch:
            patch.setattr(InterpreterBuilder, "set_grid_idx", lambda self, x, y, z: stock(self, order[x], y, z))
            patch.setattr(torch.Tensor, "new_zeros", dirty)
            call = bind(spec, tensors)
            second = fused(tile).run(Watched(), call)
        torch.testing.assert_close(second, first, rtol=0, atol=0, equal_nan=True)
        assert len(made) == (tile.splits > 1)
        return made

    return check_twice


def tensors_of(dtype, *shapes):
    return [randn(*shape, dtype=dtype) for shape in shapes]


def with_norm(dtype, rows, depth):
    norm = specs.add_and_layer_norm(dtype)
    spec = replace(specs.matmul(dtype, specs.gated(dtype)), prologue=replace(norm, outputs=norm.outputs[:1]))
    return spec, tensors_of(dtype, (rows, depth), (19, depth), (19, depth), (rows, depth), (depth,), (depth,))


def branches(dtype, rows, depth):
    spec = specs.matmul(dtype, specs.linear(dtype), specs.linear(dtype, False), specs.linear(dtype))
    return spec, tensors_of(dtype, (rows, depth), (40, depth), (40,), (8, depth), (24, depth), (24,))


def unlike_branches(dtype, rows, depth):
    spec = specs.matmul(dtype, specs.linear(dtype), specs.gated(dtype))
    return spec, tensors_of(dtype, (rows, depth), (7, depth), (7,), (19, depth), (19, depth))


def two_inputs(dtype, rows, depth):
    shapes = (rows, 20), (rows, depth), (19, 20), (19, depth), (19,), (rows, 19)
    return specs.matmul(dtype, specs.summed(dtype)), tensors_of(dtype, *shapes)


def gated(dtype, rows, depth):
    return specs.matmul(dtype, specs.gated(dtype)), tensors_of(dtype, (rows, depth), (40, depth), (40, depth))


def quantised(dtype, rows, depth):
    """The weights are in `dtype`, and so is the input in FP8."""
    x, weight = randn(rows, depth, dtype=BF16), torch.randint(-128, 128, (40, depth)).to(dtype)
    x = Scaled(x.to(dtype), torch.rand(rows, 1), by_row=True) if dtype in FP8 else x
    weight = Scaled(weight, torch.rand(40), by_row=True)
    return rescaled(specs.matmul(BF16, specs.linear(BF16)), [x, weight, randn(40, dtype=BF16)])


MATMULS = [with_norm, branches, unlike_branches, two_inputs]


@pytest.mark.parametrize("make", MATMULS)
@pytest.mark.parametrize(
    ("dtype", "rows", "tile"),
    [(BF16, 5, Tile(16, 16, 32, splits=5)), (F32, 35, Tile(32, 32, 16, splits=3))],
    ids=["an empty split", "uneven splits"],
)
def test_a_split_depth(repeats, make, dtype, rows, tile):
    (counters,) = repeats(*make(dtype, rows, 107), tile)
    assert not counters.any()


@pytest.mark.parametrize(
    ("make", "dtype"), [*((make, BF16) for make in MATMULS), (quantised, torch.int8), (quantised, FP8[0])]
)
@pytest.mark.parametrize("tile", [Tile(1, 8, 128), Tile(1, 16, 32), Tile(16, 16, 64)], ids=str)
def test_weights_that_are_loaded_early(repeats, make, dtype, tile):
    repeats(*make(dtype, 1 if tile.m == 1 else 3, 107), tile)


def test_an_adapters_short_input_does_not_shorten_the_steps_of_one_row():
    spec, tensors = two_inputs(BF16, 1, 4096)
    assert Watched().tiles(spec, bind(spec, tensors).sizes)[0].k == 4096


def test_one_row_converts_every_int8_exactly():
    weight = Scaled(torch.arange(-128, 128).to(torch.int8)[:, None], torch.ones(256), by_row=True)
    spec, tensors = rescaled(specs.matmul(F16, specs.linear(F16, False)), [torch.ones(1, 1, dtype=F16), weight])
    assert check(spec, tensors, [Tile(1, 128, 1)])[0].tolist() == [list(range(-128, 128))]


class TestPersistent:
    TILE = Tile(32, 16, 32, persistent=4)

    @pytest.mark.parametrize(("make", "dtype"), [(branches, BF16), (gated, F16), (quantised, FP8[0])])
    def test_a_few_programs_cover_all_tiles(self, repeats, make, dtype):
        spec, tensors = make(dtype, 77, 80)
        assert bind(spec, tensors).sizes.suits_tma
        repeats(spec, tensors, self.TILE)

    @pytest.mark.parametrize("transposed", [(0,), (1, 2), (0, 1, 2)], ids=str)
    def test_transposed_factors(self, repeats, transposed):
        spec, tensors = gated(BF16, 72, 40)
        tensors = [t.T.contiguous().T if i in transposed else t for i, t in enumerate(tensors)]
        assert bind(spec, tensors).sizes.suits_tma
        repeats(replace(spec, any_depth=0 in transposed), tensors, self.TILE)

    @pytest.mark.parametrize(
        "change",
        [
            lambda t: torch.cat([t[:, :8], t], 1)[:, 1:-7],
            lambda t: torch.cat([t, t[:, :1]], 1)[:, :-1],
            torch.Tensor.float,
        ],
        ids=["address", "stride", "dtype"],
    )
    @pytest.mark.parametrize("place", [0, 2])
    def test_a_call_that_tma_cannot_read_gets_plain_loads(self, change, place):
        spec, tensors = gated(BF16, 40, 40)
        tensors[place] = change(tensors[place])
        (out,) = fused(self.TILE).run(device := Watched(), bind(spec, tensors))
        assert [tile.persistent for _, tile, _ in device.launched] == [0]
        assert relative_error(out, reference(spec, tensors, exact=True)[0]) <= TOLERANCES[BF16]


@pytest.mark.parametrize("make", MATMULS)
@pytest.mark.parametrize("tile", [Tile(32, 32, 64), Tile(32, 32, 16, splits=2), Tile(16, 32, 32)], ids=str)
def test_unwanted_rows_are_skipped(monkeypatch, make, tile):
    monkeypatch.setattr(matmul_kernel, "_SKIPPING_ROWS", 1)
    spec, tensors = make(F32, 75, 40)
    rows = torch.randperm(75, dtype=torch.int32)
    spec, tensors = (
        replace(spec, skips_rows=tuple(range(len(spec.branches)))),
        [*tensors, torch.cat([rows[:20], ~rows[20:]])],
    )
    outputs = fused(tile).run(device := Watched(), bind(spec, tensors))
    for got, want in zip(kernel_for(spec).defined(tensors, outputs), tuner.expected(spec, tensors), strict=True):
        assert want[rows[:20]].all()
        assert relative_error(got, want) <= TOLERANCES[F32]
    assert all(output.isfinite().all() for output in outputs)
    reads = times_touched(spec.linears(tensors)[0].weight, device.launched[0][2])
    assert reads.unique().tolist() == [32 // tile.m]  # once for each tile that has a wanted row


def test_a_branch_that_needs_all_rows_gets_them_beside_those_that_skip(monkeypatch):
    monkeypatch.setattr(matmul_kernel, "_SKIPPING_ROWS", 1)
    spec, tensors = branches(F32, 40, 24)
    spec, rows = replace(spec, skips_rows=(0, 2)), torch.randperm(40, dtype=torch.int32)
    tensors.append(torch.cat([rows[:9], ~rows[9:]]))
    outputs = fused(Tile(16, 32, 32)).run(Watched(), bind(spec, tensors))
    pairs = zip(outputs, reference(spec, tensors), strict=True)
    assert [torch.isclose(got, want, atol=1e-4).all(1).sum() for got, want in pairs] == [16, 40, 16]
    assert [each.all(1).sum() for each in tuner.expected(spec, tensors)] == [9, 40, 9]


class TestSplitKeys:
    @staticmethod
    def ragged(dtype, lengths, keys, heads=3, queries=1):
        plain = specs.attention(dtype, zero_if_all_masked=True)
        spec = replace(plain, score=where(IN_SPAN, plain.score, -math.inf), solid_score=plain.score)
        spans = torch.tensor([[keys - 9 - length, keys - 9, Span.SOLID] for length in lengths], dtype=torch.int32)
        return spec, [*factors(dtype, queries, keys, batch=len(lengths), heads=heads), spans[:, None, None]]

    @pytest.mark.parametrize(("dtype", "queries", "splits"), [(BF16, 1, 4), (F32, 7, 16), (F16, 1, 64)])
    def test_ragged_rows(self, repeats, dtype, queries, splits):
        spec, tensors = self.ragged(dtype, [0, 3, 170, 290], 300, queries=queries)
        repeats(spec, tensors, Tile(16, 32, 16, splits=splits))

    def test_a_short_row_takes_fewer_programs_and_not_shorter_ones(self):
        spec, tensors = self.ragged(BF16, [100, 500, 1000], 1024)
        device = Watched()
        fused(Tile(16, 64, 32, splits=8)).run(device, bind(spec, tensors))
        assert times_touched(tensors[0], device.launched[0][2])[:, 0, 0, 0].tolist() == [1, 4, 8]


@pytest.mark.parametrize("size", [1e6, 1e30])
def test_the_scale_inside_exp2_takes_huge_scores(size):
    spec = replace(specs.attention(F32, causal=True), score=specs.V0 * 0.3)
    assert "SCALE = tl.constexpr(0.3" in kernel_for(spec).source.text
    q, k, v = factors(F32, 70, 70)
    (out,) = check(spec, [q * size, k, v], [Tile(32, 16, 16)])
    best = (q @ k.mT).masked_fill(~torch.ones(70, 70).tril().bool(), -math.inf).argmax(-1)
    torch.testing.assert_close(out[0, 0], v[0, 0, best[0, 0]])
