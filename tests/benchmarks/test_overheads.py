"""The two benchmarks of a model in use. Their graph counts are tested here, and their times are not."""

import pytest

from benchmarks import call_overhead, serving
from fxfuse.runtime.schedules import launches
from testbed import models

FAST = {"kernels": "torch", "compiler": "eager"}


@pytest.mark.sweep
@pytest.mark.parametrize("call", call_overhead.CALLS)
def test_each_contender_runs_one_stub_graph(call):
    assert call_overhead.measure(call, layers=1, rounds=2, calls=2).keys() == {"static", "dynamic", "optimize"}


@pytest.mark.sweep
def test_an_encoder_takes_four_graphs_on_generated_kernels():
    with launches() as launched:
        served = serving.encoder(models.build("bert", layers=1), 14, **FAST | {"kernels": "triton"})
    assert (served.graphs, sum(launch.spec.skeleton == "attention" for launch in launched)) == (4, 14)


@pytest.mark.sweep
@pytest.mark.parametrize("cache", serving.CACHES)
def test_varied_prompts_stay_within_their_graphs_and_their_memory(cache):
    served = serving.generation(models.build("llama", layers=1), cache, **FAST)
    assert served.passed, served


def test_more_graphs_or_growing_memory_fail_the_benchmark():
    flat, growing = (100, 100), (100, 110)
    cases = [(6, flat, flat), (7, flat, flat), (6, growing, flat), (6, flat, growing)]
    assert [serving.Served(500, graphs, 6, *memory).passed for graphs, *memory in cases] == [True, False, False, False]
