"""The kernels on quantised weights: in the interpreter with the H100's tiles, and as compiled for sm_90."""

import math
from collections import Counter
from dataclasses import replace

import pytest
import torch

from fxfuse.codegen.dequantise.spec import DequantiseSpec
from fxfuse.codegen.kernel import bind, candidates, reference
from fxfuse.codegen.matmul.spec import Branch, MatmulSpec, Product
from fxfuse.codegen.row.spec import Operand, Output, RowSpec
from fxfuse.codegen.tiles import Tile
from fxfuse.ir.expr import WIDTH, apply, operand, row_sum
from fxfuse.ir.quantisation import Blocks, Quantisation
from fxfuse.runtime.accuracy import relative_error
from fxfuse.runtime.offline import TARGETS, OfflineGpu, compile_launch
from fxfuse.weights.int4 import INT4
from tests.codegen.test_machine_code import WAIT, bytes_of, read
from tests.codegen.test_skeletons import BF16, EVERY_TILE, F16, F32, check
from tests.support import swept
from tests.watched import Watched

V0, V1, V2 = map(operand, range(3))
TABLE = tuple(torch.linspace(-1, 1, 16).pow(3).tolist())
NESTED = Blocks(0, 64, flat=True, looked_up=True), Blocks(0, 64 * 256, flat=True), Blocks(0, 0)
# Each with the dtypes of its codes and of its other tensors.
FORMS = {
    "int4": (INT4, torch.uint8, BF16, BF16),
    "signed": (Quantisation(4, (Blocks(1, 32),) * 2, V0, V1, signed=True), torch.int8, BF16, BF16),
    "table": (Quantisation(4, NESTED, V0 * V1 + V2, None, False, True, TABLE), torch.uint8, torch.uint8, *[F32] * 3),
    "fp8": (Quantisation(8, (Blocks(16, 128),), V0), torch.float8_e4m3fn, F32),
    "int8": (Quantisation(8, (Blocks(1, 32),) * 2, V0, -V1 * V0), torch.int8, F32, torch.int8),
}
# Llama-3.1-8B's products: their widths, the depth, and whether they are gated and have a norm.
LLAMA = {
    "qkv": ((4096, 1024, 1024), 4096, False, True),
    "output": ((4096,), 4096),
    "gate and up": ((14_336,), 4096, True, True),
    "down": ((4096,), 14_336),
}


def draw(shape, dtype):
    if dtype.is_floating_point:
        return torch.randn(shape).to(dtype)
    return torch.randint(256, shape, dtype=torch.uint8).view(dtype)


def weight(form, rows, columns):
    quantisation, codes, *dtypes = FORMS[form]
    scales = map(draw, quantisation.shapes(rows, columns), dtypes)
    if form == "signed":  # as torchao holds them
        scales = (each.T.contiguous().T for each in scales)
    return [draw((rows, columns * quantisation.bits // 8), codes), *scales]


def product(form, dtype, rows, widths, depth, gated=False, normed=False):
    count = 1 + gated
    epilogue = RowSpec((Operand(dtype),) * count, (Output(V0 * apply("sigmoid", V0) * V1 if gated else V0, dtype),))
    norm = Output(V0 * apply("rsqrt", row_sum(V0 * V0) / WIDTH + 1e-6) * V1, dtype)
    prologue = RowSpec((Operand(dtype), Operand(dtype, rows=False)), (norm,)) if normed else None
    branches = (Branch((Product(0, False),) * count, epilogue),) * len(widths)
    weights = [tensor for width in widths for _ in range(count) for tensor in weight(form, width, depth)]
    tensors = [draw((rows, depth), dtype), *weights, *[draw((depth,), dtype)] * normed]
    return MatmulSpec(dtype, 1, branches, prologue, quantisation=FORMS[form][0]), tensors


def test_the_reference_by_hand():
    codes, one = torch.tensor([[0x1F, 0x80, 0, 0]], dtype=torch.uint8), [torch.tensor([[2.0]])]

    def first(**settings):
        return Quantisation(4, (Blocks(1, 8),), V0, **settings).dequantise(codes, one, F32)[0, :4].tolist()

    assert first() == [30, 2, 0, 16]
    assert first(signed=True) == [-2, 2, 0, -16]
    assert first(high_first=True, shift=V0 * 0.5) == [3, 31, 17, 1]
    assert first(table=TABLE) == [2 * TABLE[code] for code in (15, 1, 0, 8)]


@pytest.mark.parametrize("form", ["table", "fp8"])
def test_the_reference_takes_a_large_weight_in_parts(monkeypatch, form):
    spec, tensors = DequantiseSpec(FORMS[form][0], BF16), weight(form, 200, 96)
    (whole,) = reference(spec, tensors)
    monkeypatch.setattr("fxfuse.ir.quantisation._CHUNK", 1000)
    assert torch.equal(*reference(spec, tensors), whole)


@pytest.mark.oldest
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("rows", "depth"), [(1, 328), (1, 1120), (3, 352)])
def test_siblings_with_a_norm_on_sizes_that_no_tile_divides(form, rows, depth):
    tiles = [Tile(1, 8, 512), Tile(1, 16, 2048)] if rows == 1 else [Tile(16, 32, 128, splits=2)]
    check(*product(form, F32, rows, (19, 5), depth, normed=True), tiles)


@pytest.mark.sweep
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dtype", [F32, F16, BF16], ids=str)
@pytest.mark.parametrize("rows", [1, 5, 70])
def test_every_candidate_tile(form, dtype, rows):
    spec, tensors = product(form, dtype, rows, (21,), 2144, gated=True)
    tensors[0] *= 2**-10  # or the products of int8 would overflow fp16
    check(spec, tensors, EVERY_TILE)


@pytest.mark.oldest
@pytest.mark.parametrize("form", FORMS)
def test_a_whole_weight_is_written_out(form):
    check(DequantiseSpec(FORMS[form][0], BF16), weight(form, 37, 544))


def test_two_inputs_of_different_depths():
    epilogue = RowSpec((Operand(F32),) * 2, (Output(V0 * V1, F32),))
    spec = MatmulSpec(F32, 2, (Branch((Product(0, False), Product(1, True)), epilogue),), quantisation=INT4)
    for rows, tile in ((1, Tile(1, 4, 128)), (2, Tile(16, 16, 64))):
        inputs, (codes, *scales) = [draw((rows, 256), F32), draw((rows, 72), F32)], weight("int4", 9, 72)
        check(spec, [*inputs, *weight("int4", 9, 256), codes, draw((9,), F32), *scales], [tile])


def test_codes_that_are_not_aligned_words_are_copied():
    spec, (x, codes, *scales) = product("int4", F32, 1, (6,), 64)
    for other in (codes.T.contiguous().T, torch.cat([codes[:, :1], codes], 1)[:, 1:]):
        check(spec, [x, other, *scales])


def test_scales_of_another_shape_are_never_read():
    spec, (x, codes, scales, zeros) = product("int4", F32, 1, (6,), 256)
    with pytest.raises(ValueError, match=r"scales have the shape \(6, 1\) and \(6, 2\), but .* needs \(6, 2\) and"):
        bind(spec, [x, codes, scales[:, :1], zeros])


@pytest.mark.parametrize("rows", [1, 2])
def test_what_is_not_finite_stays_in_its_row_or_column(rows):
    spec, tensors = product("int4", F32, rows, (6,), 200)
    tensors[2][4, 1] = math.nan
    (result,) = check(spec, tensors)
    assert result.isnan().all(0).tolist() == [False] * 4 + [True, False]


def test_many_rows_dequantise_once_and_keep_their_epilogue():
    spec, tensors = product("table", F32, 512, (24,), 64, gated=True, normed=True)
    device, call = Watched(), bind(spec, tensors)
    first = candidates(device, call, vendor=False)[0]
    assert relative_error(*first.run(device, call), *reference(spec, tensors)) < 1e-5
    launched = OfflineGpu("sm_90").launches_of(call, [first])
    assert Counter(each.spec.skeleton for each, _ in launched) == {"dequantise": 2, "row": 1, "matmul": 1}
    assert launched[-1][0].spec == replace(spec, quantisation=None, prologue=None)


def llama(form, rows, name, target="sm_90", every=False):
    with torch.device("meta"):
        spec, tensors = product(form, BF16, rows, *LLAMA[name])
    launches = OfflineGpu(target).launches(spec, tensors, every=every)
    return {(call.spec, tile): (call, tile) for call, tile in launches if call.spec.skeleton != "row"}.values()


ALWAYS = [pytest.param("int4", "qkv", marks=pytest.mark.oldest), ("table", "down")]
OTHERS = {(form, name) for form in ("int4", "signed", "table") for name in LLAMA} - {("int4", "qkv"), ("table", "down")}


@pytest.mark.parametrize(("form", "name"), [*ALWAYS, *(swept(*case) for case in sorted(OTHERS))])
def test_one_row_loads_128_bits_of_codes_at_a_time_and_keeps_them_in_their_thread(form, name):
    ((call, tile),) = llama(form, 1, name)
    code, weights = read(call, tile), tile.n * (1 + (name == "gate and up"))
    assert code.spill_bytes == 0
    # Before the wait, a thread has one load of 32 codes for each row, and otherwise only their scales.
    assert sum(bytes_of(load) == 16 for load in code.before(WAIT)) >= weights
    assert tile.k == 32 * 32 * tile.warps
    assert compile_launch(call, tile, "sm_90").shared_bytes <= 1024  # enough for the sums across warps alone
    # An H100 issues about 4.9 instructions in the time that its memory takes for one code.
    assert len(max(code.loops, key=len, default=code.instructions)) / (32 * weights) < 5.5
    assert (sum(each.startswith("SHFL.IDX") for each in code.instructions) >= 32 * weights) == (form == "table")


@pytest.mark.sweep
@pytest.mark.parametrize("form", ["int4", "table", "fp8"])
@pytest.mark.parametrize("rows", [1, 16, 128, 2048])
@pytest.mark.parametrize(("name", "target"), [("gate and up", "sm_90"), ("down", "sm_90"), ("qkv", "sm_89")])
def test_every_default_fits_and_spills_nothing(form, rows, name, target):
    for call, tile in llama(form, rows, name, target):
        compiled = compile_launch(call, tile, target)
        assert compiled.spill_bytes == 0
        assert compiled.shared_bytes <= TARGETS[target].shared_bytes
        assert compiled.tensor_cores == (call.spec.skeleton == "matmul" and rows > 1)
