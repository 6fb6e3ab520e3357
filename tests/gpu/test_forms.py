"""The matmul's split, persistent and row-skipping forms, through Triton's launcher and inside a CUDA graph."""

from dataclasses import replace

import pytest
import torch
import transformers

import fxfuse
from fxfuse.codegen.kernel import bind, fused
from fxfuse.codegen.matmul import kernel
from fxfuse.codegen.tiles import Tile
from fxfuse.runtime import launch_cache
from fxfuse.runtime.cuda_graphs.cuda import recorder_for
from fxfuse.runtime.devices import device_for
from fxfuse.runtime.schedules import launches
from fxfuse.runtime.tuning import tuner
from testbed import models
from tests.codegen import test_forms as forms
from tests.gpu.support import CUDA, REAL, checked_error, optimized, setbacks, slow_when_simulated

pytestmark = pytest.mark.gpu

ROWS, DEPTH, RERUNS = (1003, 2056, 200) if REAL else (70, 72, 1)
SPLIT, PERSISTENT = Tile(64, 32, 32, 3, splits=3), Tile(64, 32, 32, 3, persistent=3)


@pytest.mark.parametrize(
    ("make", "tile"),
    [
        (forms.gated, SPLIT),
        (forms.branches, PERSISTENT),
        *(
            pytest.param(*case, marks=slow_when_simulated)
            for case in [(forms.two_inputs, SPLIT), (forms.with_norm, replace(SPLIT, m=16)), (forms.gated, PERSISTENT)]
        ),
    ],
    ids=lambda each: getattr(each, "__name__", None) or str(each),
)
def test_a_recorded_launch_repeats_bitwise_on_other_tensors(make, tile):
    gpu = device_for(CUDA)
    if tile.persistent and gpu.hardware.capability < 90:
        pytest.skip("TMA needs sm_90")
    (spec, first), (_, second) = (make(torch.bfloat16, ROWS, DEPTH) for _ in range(2))
    first, second = ([tensor.to(CUDA) for tensor in tensors] for tensors in (first, second))
    with launches() as seen:
        _, steps = launch_cache.record(fused(tile), gpu, bind(spec, first))
    outputs = steps(second)
    assert [launch.tile for launch in seen] == [tile]
    assert tuner.disagreement(outputs, tuner.expected(spec, second)) <= 2**-7
    pool = recorder_for(CUDA).pool()
    replay, replayed = pool.capture(steps, [second])
    for _ in range(RERUNS):
        for output in replayed:
            output.zero_()
        replay()
        assert all(map(torch.equal, replayed, outputs))


@slow_when_simulated
@pytest.mark.parametrize("kernels", ["triton", "auto"])
def test_unwanted_padding_is_skipped_under_tuning_and_replay(monkeypatch, graphs, kernels):
    monkeypatch.setattr(kernel, "_SKIPPING_ROWS", 1)
    config = models.build("bert", tiny=not REAL, layers=1).config
    untouched = models.randomise(transformers.BertModel(config).eval()).to(CUDA)
    model, length = optimized(untouched, kernels=kernels, padded_outputs=False), 70 if REAL else 20
    for lengths in ([length, 1, 3, 2], [2, 9, 1, length], [length] * 4):
        mask = (torch.arange(length) < torch.tensor(lengths)[:, None]).long().to(CUDA)
        ids = torch.randint_like(mask, 1, config.vocab_size)
        hidden, pooled = untouched(ids, mask).values()
        checked_error(list(model(ids, mask).values()), [hidden * mask[..., None], pooled])
    report = fxfuse.report(model)
    assert ([each.kind for each in report.remarks if each.rule == "padding"], setbacks(report)) == (["fused"], [])
    assert graphs.replays == 2
