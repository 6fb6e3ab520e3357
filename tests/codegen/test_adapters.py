"""The kernels of low-rank adapters: every schedule in the interpreter, and their sm_90 code at real widths."""

import pytest
import torch

from fxfuse.codegen.kernel import bind, candidates, staged
from fxfuse.codegen.matmul.kernel import run_prologue
from fxfuse.codegen.tiles import Tile
from fxfuse.runtime.offline import TARGETS, OfflineGpu, compile_launch
from fxfuse.runtime.tuning import tuner
from testbed.calls import samples
from tests.adapted import Adapted, Layer
from tests.codegen.real_kernels import adapted_kernels, in_training
from tests.codegen.test_machine_code import WAIT, bytes_of, read
from tests.gpu.schedules import check_sample
from tests.support import check, swept
from tests.watched import Watched

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
RANKS = [(8,), (), (3, 40), (1,), (16,), (70,)]


@pytest.mark.parametrize(
    ("rows", "width", "settings", "trains", "forms"),
    [
        swept(1, 40, {"ranks": RANKS}, False, {"one row"}),
        swept(1, 136, {"ranks": RANKS, "own_dtype": BF16, "dropout": 0.2}, False, {"one row"}),
        swept(5, 600, {"ranks": RANKS, "bias": True}, False, {"split"}),
        swept(5, 200, {"ranks": RANKS, "dtype": F32}, False, {"split"}),
        swept(37, 40, {"ranks": RANKS, "dtype": F16, "dropout": 0.2}, True, {"split"}),
        swept(300, 40, {"own_dtype": BF16}, True, {"split"}),
    ],
    ids=str,
)
def test_every_schedule(rows, width, settings, trains, forms):
    model, device = Layer(width=width, **settings), Watched()
    x = torch.randn(rows, width).to(model.norm.weight.dtype).requires_grad_(trains)
    for sample in samples(model, {"x": x}, trains=trains):
        errors, problems = check_sample(device, sample, torch.device("cpu"), 0)
        assert errors
        assert problems == []
    tiles = [tile for call, tile, _ in device.launched if call.spec.skeleton == "low_rank"]
    assert {"one row" for tile in tiles if tile.m == 1} | {"split" for tile in tiles if tile.splits > 1} == forms
    assert any(call.spec.skeleton == "row" and call.spec.multiplies for call, _, _ in device.launched)


@pytest.mark.oldest
@pytest.mark.parametrize("rows", [1, swept(3)])
def test_in_decoding_both_launches_take_in_the_norm(rows, watched):
    model = torch.nn.Sequential(torch.nn.RMSNorm(20, dtype=BF16), Adapted(20, 5, (3,), BF16, F32))
    ran = check(model, torch.randn(rows, 1, 20).bfloat16())
    assert (ran.kernels, ran.work) == ({"low_rank": 1, "matmul": 1}, {})


@pytest.mark.sweep
def test_a_persistent_tile_adds_the_up_products(watched):
    model = Layer(RANKS, width=80)
    sample, *_ = samples(model.eval(), {"x": torch.randn(77, 80).bfloat16()})
    tensors = sample.tensors(torch.device("cpu"))
    results = staged(Tile(32, 16, 32, persistent=4), run_prologue).run(watched, bind(sample.spec, tensors))
    assert [tile.persistent for _, tile, _ in watched.launched] == [0, 0, 4]
    assert tuner.disagreement(results, tuner.expected(sample.spec, tensors)) < 2**-8


def launches_of(kernels, target="sm_90", *, every=False):
    found = (launch for each in kernels for launch in OfflineGpu(target).launches(each.spec, each.tensors, every=every))
    return list({(call.spec, call.sizes, tile): (call, tile) for call, tile in found}.values())


def assert_good_code(call, tile):
    code, where = read(call, tile), (call.spec.skeleton, call.sizes, str(tile))
    assert code.spill_bytes == 0, where
    assert code.before(WAIT) == [] or call.kernel.early_reads(call, tile), where
    if tile.m == 1 or call.spec.skeleton == "row":
        return
    # ptxas unrolls a short loop. The loads before its first product are then those of its first steps.
    loops = [loop for loop in code.loops if any("MMA" in each for each in loop)] or [code.before("HGMMA", "HMMA")]
    assert any(each.startswith("LDG") for loop in loops for each in loop), where
    assert all(bytes_of(each) >= 4 for loop in loops for each in loop if each.startswith("LDG")), where


# The model, batch, length, rank, dropout, whether the adapters are in fp32, the precision and the dtype.
TRAINING = [
    ("llama", 4, 2048, 16),
    ("llama", 4, 2048, 8, 0.1),
    ("llama", 4, 2048, 8, 0.0, False),
    ("llama", 4, 2048, 64, 0.1),
    ("llama", 4, 2048, 256, 0.1, False),
    ("llama", 4, 2048, 256),
    ("llama", 4, 2048, 1),
    ("llama", 4, 2048, 4, 0.0, False),
    ("llama", 4, 2048, 16, 0.0, True, "int8"),
    ("llama", 4, 2048, 16, 0.0, True, None, F16),
    ("gpt2", 3, 333, 8, 0.1),
]
INFERENCE = [
    ("llama", 1, 1, 16),
    ("llama", 1, 1, 256),
    ("llama", 1, 1, 8, 0.0, False, "int8"),
    ("llama", 16, 1, 16),
    ("llama", 4, 1, 64, 0.0, False),
    ("llama", 1, 100, 8),
    ("gpt2", 1, 1, 8),
]


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("case", [*TRAINING, *INFERENCE], ids=str)
def test_no_default_spills_or_has_a_16_bit_load_in_a_loop(case):
    kernels = adapted_kernels(*case)
    assert sum(len(each.spec.adapters) for each in kernels) == (7 if case[0] == "llama" else 4)
    for launch in launches_of(in_training(kernels) if case in TRAINING else kernels):
        assert_good_code(*launch)


@pytest.mark.sweep
@pytest.mark.parametrize("target", ["sm_80", "sm_86", "sm_120"])
@pytest.mark.parametrize("case", [("llama", 4, 2048, 64, 0.1), ("llama", 2, 512, 16, 0.0, True, None, F32)], ids=str)
def test_the_defaults_fit_other_gpus(target, case):
    for call, tile in launches_of(in_training(adapted_kernels(*case)[1:3]), target):
        compiled = compile_launch(call, tile, target)
        assert compiled.shared_bytes <= TARGETS[target].shared_bytes
        assert ".tf32" not in compiled.ptx


@pytest.mark.sweep
def test_the_up_product_does_not_serialise_a_persistent_loop():
    gpu, (_, kernel, *_) = OfflineGpu("sm_90"), adapted_kernels("llama", 4, 2048, 16)
    call = bind(kernel.spec, kernel.tensors)
    schedule = next(each for each in candidates(gpu, call, vendor=False) if each.tile.persistent)
    code = read(*gpu.launches_of(call, [schedule])[-1])
    inner = min((loop for loop in code.loops if any(each.startswith("HGMMA") for each in loop)), key=len)
    assert [sum(name in each for each in inner) for name in ("HGMMA", "WARPGROUP.DEPBAR")] == [4, 1]


@pytest.mark.sweep
def test_after_the_vendors_product_the_epilogue_adds_the_up_product():
    """So a linear with an epilogue has no more passes over its result than it has without adapters."""
    gpu, (_, _, kernel, _) = OfflineGpu("sm_90"), adapted_kernels("llama", 4, 2048, 16)
    call = bind(kernel.spec, kernel.tensors)
    norm, downs, gated = gpu.launches_of(call, call.kernel.vendor_schedules(call))
    assert [each.spec.skeleton for each, _ in (norm, downs, gated)] == ["row", "low_rank", "row"]
    assert [output.shape for output in gated[0].outputs] == [(4, 2048, 8192)]
    assert_good_code(*gated)
