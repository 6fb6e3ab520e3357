"""What the interpreter accepts and a compiler might not, and what only compiled code shows."""

import math

import pytest
import torch

from fxfuse.codegen.matmul.spec import Branch, Product
from fxfuse.codegen.row.spec import Operand, Output, RowSpec
from fxfuse.codegen.tiles import Tile
from fxfuse.ir.expr import apply, number, operand, row_sum, where
from fxfuse.ir.limits import MAX_ROW_WIDTH
from fxfuse.runtime.offline import compile_offline
from tests.codegen import specs
from tests.codegen.specs import V0

pytestmark = pytest.mark.oldest

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16


def meta(*shapes, dtype=F32):
    return [torch.empty(shape, dtype=dtype, device="meta") for shape in shapes]


def test_every_primitive_compiles_in_fp32():
    values = [specs.primitive(name) for name in specs.OF_TWO_OPERANDS]
    assert [value.op for value in values] == specs.OF_TWO_OPERANDS
    outputs = tuple(Output(value, torch.bool if value.boolean else F32, value.op != "row_sum") for value in values)
    compiled = compile_offline(RowSpec((Operand(F32),) * 2, outputs), meta((1, 100), (1, 100)), "sm_90")
    assert "max.NaN.f32" in compiled.ptx
    assert "min.NaN.f32" in compiled.ptx


def test_operands_outputs_and_constants_of_every_kind_compile_without_fp64():
    dtypes = (torch.bool, torch.int64, torch.int32, torch.uint8, BF16)
    axes = [(True, True), (True, False), (False, True), (True, True), (False, False)]
    operands = (Operand(F32), *(Operand(dtype, *varies) for dtype, varies in zip(dtypes, axes, strict=True)))
    shapes = [(5, 40), (5, 40), (5, 1), (40,), (5, 40), ()]
    tensors = [meta(shape, dtype=each.dtype)[0] for shape, each in zip(shapes, operands, strict=True)]
    keep, total = operand(1, torch.bool), sum(map(operand, range(2, 6)), V0)
    constants = (1e-40, math.inf, -math.inf, math.nan, torch.finfo(F32).min, 0.0)
    outputs = (
        Output(keep & (total > 0.0), torch.bool),
        Output(row_sum(number(keep)) > 1.0, torch.bool, columns=False),
        Output(operand(2), F16, columns=False),
        Output(operand(5) * 2.0, F32),
        *(Output(where(keep, c, 1.0) + apply("maximum", V0 * c, c) + apply("abs", c), F32) for c in constants),
    )
    assert ".f64" not in compile_offline(RowSpec(operands, outputs), tensors, "sm_80").ptx


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_sizes_and_strides_of_one_compile(dtype):
    """Triton turns an integer argument that equals 1 into a constant, which lacks a block's methods."""
    one = meta((1, 1), dtype=dtype)
    attention = specs.attention(dtype, Operand(dtype), causal=dtype == F32)
    bias = meta((1,), dtype=dtype)
    matmul = specs.matmul(dtype, specs.summed(dtype), specs.linear(dtype, source=1), specs.linear(dtype, False, 1))
    for spec, tensors in [
        (specs.add_and_layer_norm(dtype), one * 4),
        (matmul, one * 4 + bias + one * 2 + bias + one),
        (attention, [meta(3, dtype=dtype)[0].as_strided((2, 2, 1, 1), (1, 1, 1, 1))] * 4),
        (attention, meta((2, 2), dtype=dtype) + meta((1, 2), (1, 2), (2, 1), dtype=dtype)),
    ]:
        assert compile_offline(spec, tensors, "sm_90").registers > 0


def test_mixed_dtypes_compile_as_under_autocast():
    compared = Branch((Product(1, False),), RowSpec((specs.PRODUCT,), (Output(V0 > 0.0, torch.bool),)))
    matmul = specs.matmul(BF16, specs.linear(BF16, False), specs.linear(BF16, False), compared)
    wide, narrow = (meta((64, 64), dtype=dtype) for dtype in (F32, BF16))
    assert compile_offline(matmul, wide + narrow + wide + narrow + wide, "sm_90").tensor_cores
    assert compile_offline(specs.attention(BF16, key_dtype=F32), narrow + wide + narrow, "sm_90").tensor_cores


@pytest.mark.parametrize(
    ("spec", "shapes"),
    [(specs.matmul(F32, specs.linear(F32, False)), [(64, 64)] * 2), (specs.attention(F32), [(16, 32)] * 3)],
    ids=["matmul", "attention"],
)
@pytest.mark.parametrize("precision", ["ieee", "tf32"])
def test_tf32_follows_torchs_setting(spec, shapes, precision):
    before, torch.backends.cuda.matmul.fp32_precision = torch.backends.cuda.matmul.fp32_precision, precision
    try:
        compiled = compile_offline(spec, meta(*shapes), "sm_80")
    finally:
        torch.backends.cuda.matmul.fp32_precision = before
    assert ("tf32" in compiled.ptx) == compiled.tensor_cores == (precision == "tf32")


def test_a_norm_reads_and_writes_16_bytes_at_a_time():
    tensors = meta((64, 4096), (64, 4096), (4096,), (4096,), dtype=BF16)
    ptx = compile_offline(specs.add_and_layer_norm(BF16), tensors, "sm_90").ptx
    assert ptx.count("ld.global") == ptx.count("ld.global.v4.b32") > 0
    assert "st.global.v4.b32" in ptx


def test_the_widest_row_compiles():
    tensors = meta((2, MAX_ROW_WIDTH), dtype=BF16)
    spec = RowSpec((Operand(BF16),), (Output(V0 * row_sum(V0 * V0), BF16),))
    compiled = compile_offline(spec, tensors, "sm_90")
    assert compiled.registers * 32 * compiled.tile.warps <= 65_536


def test_a_spill_is_reported():
    spec, tensors = specs.matmul(F16, specs.linear(F16, False)), meta((128, 64), (128, 64), dtype=F16)
    compiled = compile_offline(spec, tensors, "sm_80", Tile(128, 128, 16, warps=2))
    assert (compiled.spill_bytes > 0, compiled.registers) == (True, 255)


def test_an_unknown_target_is_refused():
    with pytest.raises(ValueError, match="unknown target 'sm_70'; the targets are sm_80"):
        compile_offline(specs.attention(F32), meta(*[(16, 16)] * 3), "sm_70")
