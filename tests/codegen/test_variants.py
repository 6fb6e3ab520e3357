"""The backward, int8 and FP8 kernels at the models' real widths, compiled for GPUs that need not be there."""

import itertools
import re

import pytest
import torch

from fxfuse import FP8Recipe
from fxfuse.codegen.attention.spec import AttentionSpec
from fxfuse.codegen.row.spec import Operand
from fxfuse.ir.expr import COLUMN, WEIGHT, apply, operand
from fxfuse.ir.limits import FP8
from fxfuse.runtime.offline import TARGETS, OfflineGpu, compile_launch
from testbed.models import NAMES
from tests.codegen.real_kernels import Kernel, in_training, kernels_of

BF16, F32 = torch.bfloat16, torch.float32
SWEEP = pytest.mark.sweep
_FP8_PRODUCT = re.compile(r"(wgmma\.mma_async|mma\.sync)\S*\.e[45]m[32]\.e[45]m[32]|tcgen05\.mma\S*f8")


def faults(kernels, target):
    gpu, launches = OfflineGpu(target), {}
    for kernel in kernels:
        for call, tile in gpu.launches(kernel.spec, kernel.tensors):
            launches[call.spec, tile, call.sizes, tuple(t.stride() for t in call.tensors)] = call, tile
    assert launches
    for call, tile in launches.values():
        compiled, spec = compile_launch(call, tile, target), getattr(call.spec, "forward", call.spec)
        dtype = spec.dtype if spec.skeleton in ("matmul", "attention", "indexer") and tile.m > 1 else F32
        # sm_90 and sm_100 have FP8 instructions only for 64 rows or more.
        in_fp8 = dtype in FP8 and (target not in ("sm_90", "sm_100") or tile.m >= 64)
        checks = {
            f"needs {compiled.shared_bytes} shared bytes": compiled.shared_bytes > TARGETS[target].shared_bytes,
            f"spills {compiled.spill_bytes} bytes": dtype != F32 and compiled.spill_bytes > 0,
            "uses no tensor cores": dtype != F32 and not compiled.tensor_cores,
            "has no FP8 instruction": in_fp8 and not _FP8_PRODUCT.search(compiled.ptx),
            "sums over 128 FP8 products imprecisely": in_fp8 and target == "sm_90" and not _adds_in_fp32(compiled.ptx),
            "uses TF32": "tf32" in compiled.ptx,
        }
        yield from (
            f"{call.spec.skeleton} {call.sizes}, tile {tile}: {fault}" for fault, found in checks.items() if found
        )


def _adds_in_fp32(ptx):
    """Whether a run of FP8 instructions ever starts from zero, and so leaves the long sum to plain adds."""
    loop = ptx[ptx.index("wgmma.mma_async") : ptx.rindex("wgmma.wait_group")]
    return "add.f32" in loop or "add.rn.f32" in loop


def resized(kernels, *sizes, skeleton=None):
    return [kernel.resized(*size) for kernel in kernels for size in sizes if skeleton in (None, kernel.spec.skeleton)]


@SWEEP
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("name", "dtype"), [*((name, BF16) for name in NAMES), ("gptj", F32)], ids=str)
def test_the_backward_pass_of_a_model(name, dtype, target):
    assert list(faults(in_training(resized(kernels_of(name, dtype), (4, 512))), target)) == []


@pytest.mark.oldest
@pytest.mark.parametrize("target", [pytest.param("sm_80", marks=SWEEP), "sm_90"])
def test_the_backward_pass_of_an_attention_with_dropout(target):
    factors = torch.empty(3, 32, 512, 12, 64, dtype=BF16, device="meta").transpose(2, 3)
    kept = WEIGHT * (apply("uniform", operand(1), COLUMN) < 0.9) * (1 / 0.9)
    spec = AttentionSpec(
        operand(0) * 0.125,
        (Operand(F32, columns=False),),
        BF16,
        BF16,
        zero_if_all_masked=True,
        heads_inner=True,
        weight=kept,
    )
    kernels = in_training([Kernel(spec, (*factors, torch.empty(32, 12, 512, 1, device="meta")))])
    assert [each.spec.skeleton for each in kernels] == ["attention", "row", "attention_grad"]
    assert list(faults(kernels, target)) == []


@pytest.mark.parametrize(
    ("precision", "target", "name", "sizes"),
    [
        pytest.param("fp8", "sm_90", "gptj", [(2, 2048)], marks=pytest.mark.oldest),
        ("int8", "sm_80", "gptj", [(1, 1)]),
        *(
            pytest.param(precision, target, name, [(1, 1), (1, 16), (2, 32), (2, 2048)], marks=SWEEP)
            for precision, target in itertools.product(("int8", "fp8"), TARGETS)
            if precision == "int8" or TARGETS[target].capability >= 89
            for name in ("gptj", "llama")
        ),
    ],
    ids=str,
)
def test_quantised_linears(precision, target, name, sizes):
    kernels = [k for k in kernels_of(name, BF16, precision=precision) if is_quantised(k)]
    assert list(faults(resized(kernels, *sizes), target)) == []


@SWEEP
@pytest.mark.parametrize("target", ["sm_89", "sm_90", "sm_100", "sm_120"])
def test_a_training_step_in_fp8(target):
    linears = resized(kernels_of("wide", BF16), (4, 2048), (3, 333), skeleton="matmul")
    kernels = list(filter(is_quantised, in_training(linears, FP8Recipe("current"))))
    assert {kernel.tensors[0].dtype for kernel in kernels} == set(FP8)
    assert list(faults(kernels, target)) == []


def is_quantised(kernel):
    tensors = (*kernel.tensors, *kernel.spec.allocate(kernel.tensors))
    return any(tensor.dtype in (torch.int8, *FP8) for tensor in tensors)
