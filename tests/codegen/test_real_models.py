"""The reference models' kernels at their real widths, compiled for GPUs that need not be there."""

import itertools
import re

import pytest
import torch

from fxfuse.ir.limits import FLOATS
from fxfuse.runtime.offline import TARGETS, OfflineGpu, compile_launch
from testbed.models import DECODERS, NAMES
from tests.codegen.real_kernels import kernels_of

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
# Batch and length. Triton specialises on whether 16 divides a length, and with it the rows of a dense mask.
SIZES = ((1, 7), (1, 16), (1, 23), (2, 32), (1, 50), (4, 512), (3, 333))
# The targets' cases: model, batch, length and slots of the static cache.
TABLE = [
    ("llama", 1, 1, 512),
    ("llama", 16, 1, 4096),
    ("gpt2", 1, 1, 256),
    ("gpt2", 1, 1, 1024),
    ("gptj", 1, 1, 512),
    ("bert", 1, 128, None),
    ("bert", 32, 512, None),
    ("clip", 8, 77, None),
    ("llama", 1, 4096, 4096),
    ("llama", 1, 4096, None),
]
_WIDE_LOAD = re.compile(r"ld\.global\S*\.(v4\.b32|v2\.b64)|cp\.async\.(cg|bulk)")


def faults(kernels, target, *, every=False):
    """Of the launches of each kernel's default schedule. With `every`, the other candidates' must fit too."""
    gpu, seen = OfflineGpu(target), set()
    for is_default, kernel in itertools.product((True, False)[: 1 + every], kernels):
        for call, tile in gpu.launches(kernel.spec, kernel.tensors, every=not is_default):
            key = (call.spec, tile, call.sizes, tuple(t.stride() for t in call.tensors))
            if key not in seen:
                seen.add(key)
                found = _faults(call, compile_launch(call, tile, target), is_default)
                yield from (f"{kernel}, {call.spec.skeleton} tile {tile}, {fault}" for fault in found)


def _faults(call, compiled, is_default):
    tile, ptx = compiled.tile, compiled.ptx
    product = call.spec.skeleton in ("matmul", "attention")
    half = product and call.spec.dtype != F32
    # Behind a matmul's early step, a single one leaves no loop to pipeline.
    loops = not call.kernel.early_reads(call, tile) or call.sizes.depth[0] > 2 * tile.k
    checks = {
        f"spills {compiled.spill_bytes} bytes": is_default and compiled.spill_bytes > 0,
        f"needs {compiled.shared_bytes} shared bytes": compiled.shared_bytes > TARGETS[compiled.target].shared_bytes,
        "uses no tensor cores": half and tile.m > 1 and not compiled.tensor_cores,
        "uses TF32": "tf32" in ptx,
        "has no 16-byte loads": product and not _WIDE_LOAD.search(ptx),
        "has no asynchronous copies": product and tile.stages > 1 and loops and "cp.async" not in ptx,
        "has no wgmma": half and compiled.target == "sm_90" and tile.m >= 64 and "wgmma" not in ptx,
    }
    return [fault for fault, found in checks.items() if found]


# Each case compiles all of one model's kernels, at one size. Together they hold the cases with the least room to spare.
@pytest.mark.parametrize(
    ("name", "dtype", "attention", "padded", "target", "size"),
    [
        pytest.param("gpt2", BF16, "eager", True, "sm_80", (27, 77), marks=pytest.mark.sweep),
        pytest.param("gptj", F32, "eager", True, "sm_89", (1, 50), marks=pytest.mark.oldest),
        pytest.param("clip", F16, "sdpa", False, "sm_89", (8, 50), marks=pytest.mark.sweep),
        pytest.param("bert", F32, "sdpa", True, "sm_80", (2, 7), marks=pytest.mark.sweep),
        pytest.param("llama", BF16, "sdpa", True, "sm_90", (4, 512), marks=pytest.mark.oldest),
    ],
    ids=str,
)
def test_a_sample_fits_its_target(name, dtype, attention, padded, target, size):
    kernels = kernels_of(name, dtype, attention, padded)
    assert {kernel.spec.skeleton for kernel in kernels} >= {"matmul", "attention"}
    assert list(faults([kernel.resized(*size) for kernel in kernels], target)) == []


@pytest.mark.parametrize("batch", [pytest.param(1, marks=pytest.mark.oldest), 16])
def test_a_decode_step_fits_an_h100(batch):
    kernels = [kernel.resized(batch, 1, 4096) for kernel in kernels_of("llama", BF16, length=1, slots=23)]
    assert any(getattr(kernel.spec, "new", None) for kernel in kernels)
    assert list(faults(kernels, "sm_90")) == []


@pytest.mark.sweep
@pytest.mark.parametrize(("name", "batch", "length", "slots"), TABLE)
def test_every_candidate_for_a_target_fits_an_h100(name, batch, length, slots):
    kernels = kernels_of(name, BF16, batch=batch, length=length, slots=slots)
    assert any(getattr(kernel.spec, "new", None) for kernel in kernels) == bool(slots)
    assert list(faults(kernels, "sm_90", every=True)) == []


@pytest.mark.sweep
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", NAMES)
def test_every_kernel_fits_every_target_in_every_size_class(name, dtype, target):
    # Older releases of transformers have no SDPA for GPT-J, and None gives a model's best.
    kernels = []
    for attention, padded in itertools.product(("eager", None), (True, False)):
        kernels += [kernel.resized(*size) for kernel in kernels_of(name, dtype, attention, padded) for size in SIZES]
    if name in DECODERS:
        step = kernels_of(name, dtype, length=1, slots=23)
        kernels += [kernel.resized(batch, 1, slots) for kernel in step for batch, slots in ((1, 100), (5, 1024))]
    assert {kernel.spec.skeleton for kernel in kernels} >= {"matmul", "attention"}
    assert list(faults(kernels, target)) == []
