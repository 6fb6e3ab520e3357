"""On the stand-in, the GPU check's cases must count their replays too."""

import gc

import pytest

from benchmarks.bench import Bench
from benchmarks.cases import CheckFailed
from benchmarks.replay_checks import beside_inductor, forward, replay_cases
from benchmarks.usage_checks import usage_cases
from fxfuse.replay.recording import Recording
from tests.replay.stand_in import StandIn

BENCH = Bench(gpu=False)


@pytest.mark.sweep
@pytest.mark.parametrize("case", [*replay_cases(BENCH), *usage_cases(BENCH)], ids=lambda case: case.name)
def test_each_case_passes_on_the_stand_in(gpu, case):
    gc.collect()
    case.run()
    assert gpu.replays or case.name in ("usage/generate/beams", "usage/stream/encoder")


@pytest.mark.sweep
@pytest.mark.parametrize(("name", "attention"), [("clip", "sdpa"), ("llama", "eager"), ("gptj", "eager")])
def test_the_other_models_are_replayed(gpu, name, attention):
    forward(BENCH, name, attention)
    assert gpu.captures == 4


def test_a_case_fails_if_nothing_is_replayed_or_a_replay_does_nothing(gpu, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(CheckFailed, match="0 CUDA graphs"):
        patch.setattr(Recording, "admits", lambda *_: False)
        beside_inductor(BENCH)
    capture = StandIn.capture
    monkeypatch.setattr(StandIn, "capture", lambda *args: (list, capture(*args)[1]))
    with pytest.raises(CheckFailed, match="fxfuse, "):
        beside_inductor(BENCH)
