from dataclasses import replace

import pytest

from benchmarks import pass_time
from benchmarks.pass_time import PassTime


def test_the_passes_of_one_graph_are_timed():
    found = pass_time.measure(1, "decode", repeats=2)
    assert 0 < found.least_s <= found.first_s
    assert found.nodes > found.ops >= found.kernels > 0


@pytest.mark.sweep
@pytest.mark.parametrize("phase", pass_time.PHASES)
def test_a_deeper_model_has_more_ops_but_no_more_kernels(phase):
    shallow, deep = (pass_time.measure(layers, phase, repeats=2) for layers in (1, 2))
    assert deep.nodes > shallow.nodes
    assert deep.ops > shallow.ops
    assert deep.kernels == shallow.kernels


@pytest.mark.parametrize(
    ("first_s", "deep", "miss"),
    [
        (1.9, {}, None),
        (2.0, {}, "not under 2"),
        (1.9, {"least_s": 12.1}, "12.1 times as long"),
        (1.9, {"kernels": 6}, "grow from 5 to 6"),
    ],
)
def test_each_limit_is_held_against_the_figures(first_s, deep, miss):
    shallow = PassTime(layers=32, nodes=2000, first_s=first_s, least_s=1.0, ops=160, kernels=5)
    misses = list(pass_time.misses(shallow, replace(shallow, **{"layers": 320, "least_s": 12.0} | deep)))
    assert [miss in text for text in misses] == [True] * bool(miss)
