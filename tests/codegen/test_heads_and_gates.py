"""Wide and unequal heads, gates and diffusion blocks at their real sizes, compiled for GPUs that need not be there."""

from dataclasses import replace

import pytest
import torch

from fxfuse.codegen.kernel import bind, candidates, reference
from fxfuse.codegen.row.spec import Operand, Output, RowSpec
from fxfuse.ir.expr import apply
from fxfuse.runtime.accuracy import relative_error
from fxfuse.runtime.devices import Interpreter
from fxfuse.runtime.offline import TARGETS
from tests.codegen import specs
from tests.codegen.real_kernels import Kernel, in_training, kernels_of
from tests.codegen.specs import V0, V1
from tests.codegen.test_skeletons import EVERY_TILE, check, randn
from tests.codegen.test_variants import faults

BF16, F32 = torch.bfloat16, torch.float32
pytestmark = pytest.mark.sweep


def gated(dtype, **settings):
    epilogue = RowSpec((Operand(dtype),) * 2, (Output(V0 * apply("sigmoid", V1), dtype),))
    return replace(specs.attention(dtype, heads_inner=True, **settings), epilogue=epilogue)


def factors(make, queries, keys, key_size, value_size, *, gate=False):
    shapes = [(queries, 8, key_size), (keys, 2, key_size), (keys, 2, value_size), *[(queries, 8, value_size)] * gate]
    return tuple(make(2, *shape).transpose(1, 2) for shape in shapes)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("sizes", "gate"), [((512, 512), False), ((192, 128), False), ((256, 256), True)], ids=str)
@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_the_default_tiles_fit(dtype, sizes, gate, target):
    def empty(*shape):
        return torch.empty(shape, dtype=dtype, device="meta")

    attention = gated if gate else specs.attention
    prompt = Kernel(attention(dtype, causal=True), factors(empty, 512, 512, *sizes, gate=gate))
    step = Kernel(attention(dtype), factors(empty, 1, 4096, *sizes, gate=gate))
    trained = [] if (dtype, sizes[0]) == (F32, 512) else in_training([prompt])  # the pass declines that one
    assert list(faults([prompt, step, *trained], target)) == []


@pytest.mark.parametrize("target", ["sm_80", "sm_89", "sm_90"])
@pytest.mark.parametrize("batch", [1, 2])
def test_a_flux_block_fits(batch, target):
    kernels = kernels_of("flux", BF16, padded=False, batch=batch, length=4096 + 512)
    assert {kernel.spec.skeleton for kernel in kernels} == {"matmul", "joined_heads", "attention"}
    assert list(faults(kernels, target)) == []


@pytest.mark.parametrize(("queries", "keys"), [(19, 45), (1, 300)])
@pytest.mark.parametrize("sizes", [(512, 512), (24, 12)], ids=str)
def test_every_tile_applies_a_gate(sizes, queries, keys):
    check(gated(F32), factors(randn, queries, keys, *sizes, gate=True), EVERY_TILE)


def test_the_vendors_schedule_applies_a_gate():
    spec, tensors = gated(F32, zero_if_all_masked=True), factors(randn, 19, 45, 24, 12, gate=True)
    device, call = Interpreter(), bind(spec, tensors)
    (out,) = candidates(device, call, vendor=True)[-1].run(device, call)
    assert out.stride() == call.outputs[0].stride()
    assert relative_error(out, reference(spec, tensors, exact=True)[0]) < 1e-5
