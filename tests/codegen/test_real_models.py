"""The reference models' kernels at their real widths, compiled for GPUs that need not be there."""

import itertools

import pytest
import torch

from benchmarks.models import NAMES
from fxfuse.ir.specs import FLOATS
from fxfuse.runtime.offline import SHARED_BYTES, compile_offline
from tests.codegen.real_kernels import kernels_of

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
TARGETS = ("sm_80", "sm_89", "sm_90")


def faults(kernel, target):
    compiled = compile_offline(kernel.spec, kernel.tensors, target)
    product = kernel.spec.skeleton != "row"
    half = product and kernel.spec.dtype != F32
    checks = {
        f"spills {compiled.spill_bytes} bytes": compiled.spill_bytes > 0,
        f"needs {compiled.shared_bytes} bytes of shared memory": compiled.shared_bytes > SHARED_BYTES[target],
        "uses no tensor cores": half and not compiled.tensor_cores,
        "uses TF32": "tf32" in compiled.ptx,
        "has no asynchronous copies": product and "cp.async" not in compiled.ptx,
        "has no wgmma": half and target == "sm_90" and compiled.tile.m >= 64 and "wgmma" not in compiled.ptx,
    }
    return [f"{kernel}, tile {compiled.tile}, {fault}" for fault, found in checks.items() if found]


# Each case compiles all of one model's kernels, at one size. Together they hold the cases with the least room to spare.
@pytest.mark.parametrize(
    ("name", "dtype", "attention", "padded", "target", "rows", "lengths"),
    [
        pytest.param("gpt2", BF16, "eager", True, "sm_80", 2048, (77, 77), marks=pytest.mark.oldest),
        pytest.param("gptj", F32, "eager", True, "sm_89", 64, (50, 50), marks=pytest.mark.oldest),
        ("gptj", F16, "eager", True, "sm_90", 32, (23, 23)),
        pytest.param("clip", F16, "sdpa", False, "sm_89", 2048, (50, 50), marks=pytest.mark.oldest),
        ("bert", F32, "sdpa", True, "sm_80", 16, (7, 7)),
        pytest.param("llama", BF16, "sdpa", True, "sm_90", 2048, (512, 512), marks=pytest.mark.oldest),
        ("llama", BF16, "sdpa", True, "sm_80", 1, (1, 7)),
    ],
    ids=str,
)
def test_a_sample_fits_its_target(name, dtype, attention, padded, target, rows, lengths):
    kernels = kernels_of(name, dtype, attention, padded)
    assert {kernel.spec.skeleton for kernel in kernels} == {"row", "matmul", "attention"}
    sized = [k.with_lengths(*lengths) if k.spec.skeleton == "attention" else k.with_rows(rows) for k in kernels]
    assert [fault for kernel in sized for fault in faults(kernel, target)] == []


@pytest.mark.sweep
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", NAMES)
def test_every_kernel_fits_every_target_in_every_size_class(name, dtype, target):
    # Older releases of transformers have no SDPA for GPT-J, and None gives a model's best.
    distinct = {}
    for attention, padded in itertools.product(("eager", None), (True, False)):
        kernels = kernels_of(name, dtype, attention, padded)
        assert {kernel.spec.skeleton for kernel in kernels} == {"row", "matmul", "attention"}
        distinct |= {(sized.spec, str(sized)): sized for kernel in kernels for sized in kernel.in_every_size_class()}
    assert [fault for kernel in distinct.values() for fault in faults(kernel, target)] == []
