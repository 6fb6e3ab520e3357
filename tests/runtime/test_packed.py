"""The vendor's schedule on weights that are adjacent, and on weights that only nearly are."""

import functools

import pytest
import torch

from fxfuse.codegen.kernel import reference, run_default
from fxfuse.codegen.matmul import vendor
from fxfuse.codegen.matmul.packed import adjacency, products
from fxfuse.codegen.matmul.spec import Branch, MatmulSpec, Product
from fxfuse.codegen.row.spec import Operand, Output, RowSpec
from fxfuse.ir.expr import operand
from fxfuse.runtime.devices import Interpreter
from tests.runtime.stand_in import TILES
from tests.runtime.test_ops import GATED, run
from tests.support import observe

pytestmark = pytest.mark.oldest

K = 8


def plain(biases, inputs=(0, 0, 0), dtype=torch.float32):
    identity = RowSpec((Operand(dtype),), (Output(operand(0), dtype),))
    branches = tuple(Branch((Product(x, bias is not None),), identity) for x, bias in zip(inputs, biases, strict=True))
    return MatmulSpec(dtype, len(set(inputs)), branches)


def rows(*widths):
    return list(torch.randn(sum(widths), K).split(widths))


def blocks(*widths):
    return [piece.view(K, -1).T for piece in torch.randn(sum(widths) * K).split([width * K for width in widths])]


def biases(*widths):
    return list(torch.randn(sum(widths)).split(widths))


def neighbouring_storages():
    memory = bytearray(torch.randn(24, K).numpy().tobytes())
    return [torch.frombuffer(memory, dtype=torch.float32, count=8 * K, offset=32 * K * n).view(8, K) for n in range(3)]


NONE = [None] * 3
CASES = {
    "rows": (lambda: (rows(8, 4, 4), biases(8, 4, 4)), {"linear": 1}),
    "no biases": (lambda: (rows(8, 4, 4), NONE), {"linear": 1}),
    "another order": (lambda: (rows(4, 4, 8)[::-1], biases(4, 4, 8)[::-1]), {"linear": 1}),
    "inside a larger buffer": (lambda: (rows(3, 8, 8, 8, 5)[1:4], biases(1, 8, 8, 8)[1:]), {"linear": 1}),
    "columns": (lambda: ([w.T for w in torch.randn(K, 16).split([8, 4, 4], 1)], NONE), {"linear": 1}),
    "blocks": (lambda: (blocks(8, 8, 8), NONE), {"bmm": 1}),
    "blocks with biases": (lambda: (blocks(8, 8, 8), biases(8, 8, 8)), {"baddbmm": 1}),
    "blocks of two widths": (lambda: (blocks(8, 4, 4), NONE), {"linear": 1, "bmm": 1}),
    "one without a bias": (lambda: (rows(8, 8, 8), [*biases(8, 8), None]), {"linear": 2}),
    "a gap": (lambda: ([w for w in rows(8, 8, 1, 8) if len(w) == 8], NONE), {"linear": 2}),
    "biases apart": (lambda: (rows(8, 8, 8), [b.clone() for b in biases(8, 8, 8)]), {"linear": 3}),
    "biases in another order": (lambda: (rows(8, 8, 8), biases(8, 8, 8)[::-1]), {"linear": 3}),
    "one weight thrice": (lambda: (rows(8) * 3, NONE), {"linear": 3}),
    "the middle one transposed": (
        lambda: ([w.T if n == 1 else w for n, w in enumerate(rows(8, 8, 8))], NONE),
        {"linear": 3},
    ),
    "neighbouring storages": (lambda: (neighbouring_storages(), NONE), {"linear": 3}),
}


def arguments(inputs, weights, bias):
    return [*inputs, *(t for pair in zip(weights, bias, strict=True) for t in pair if t is not None)]


def packed(spec, tensors):
    return observe(vendor.matmul, spec, tensors, products, functools.partial(run_default, Interpreter()))


@pytest.mark.parametrize("shape", [(1, 1, K), (2, 3, K)], ids=str)
@pytest.mark.parametrize("case", CASES)
def test_each_adjacent_run_is_one_product(case, shape):
    make, expected = CASES[case]
    weights, bias = make()
    spec, tensors = plain(bias), arguments([torch.randn(shape)], weights, bias)
    ran = packed(spec, tensors)
    assert ran.heavy == expected
    assert bool(adjacency(spec, tensors)) == (expected != {"linear": 3})
    torch.testing.assert_close(ran.output, reference(spec, tensors))
    assert [(t.stride(), t.storage_offset()) for t in ran.output] == [(t.stride(), 0) for t in spec.allocate(tensors)]
    assert len({t.untyped_storage().data_ptr() for t in ran.output}) == 3


def test_weights_that_read_different_inputs_stay_apart():
    spec, tensors = plain(NONE, inputs=(0, 0, 1)), arguments(torch.randn(2, 3, K), rows(8, 8, 8), NONE)
    ran = packed(spec, tensors)
    assert ran.heavy == {"linear": 2}
    torch.testing.assert_close(ran.output, reference(spec, tensors))


def test_the_specs_dtype_decides_and_not_autocast():
    bias = biases(8, 4, 4)
    spec, tensors = plain(bias, dtype=torch.float16), arguments([torch.randn(3, K)], rows(8, 4, 4), bias)
    with torch.autocast("cpu", torch.bfloat16):
        ran = packed(spec, tensors)
    assert ran.heavy == {"linear": 1}
    torch.testing.assert_close(ran.output, reference(spec, tensors))


def test_an_epilogue_reads_the_one_product_in_place():
    tensors = [torch.randn(2, 3, K), *rows(8, 8)]
    ran = packed(GATED, tensors)
    assert (ran.heavy, ran.kernels) == ({"linear": 1}, {"row": 1})
    assert "clone" not in ran.torch_ops
    torch.testing.assert_close(ran.output, reference(GATED, tensors))


def test_adjacent_weights_are_a_bucket_with_one_more_candidate(gpu, new_op):
    gpu.costs[None] = 0.1
    op, together = new_op(GATED, "auto"), [torch.randn(3, K), *rows(8, 8)]
    apart = [tensor.clone() for tensor in together]
    run(op, together)
    run(op, apart)
    assert gpu.timed == [*TILES, None, None, *TILES, None]
    assert observe(op.run, together).heavy == {"linear": 1}
    assert observe(op.run, apart).heavy == {"linear": 2}
