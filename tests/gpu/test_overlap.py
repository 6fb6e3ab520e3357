"""Programmatic dependent launch: which launches get it, and the comparison that decides whether a graph keeps it."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from fxfuse.private import triton_api
from fxfuse.runtime import overlap
from fxfuse.runtime.cuda_graphs import dependent, trial
from testbed import models
from tests import simgpu
from tests.gpu.support import REAL, optimized, randn, slow_when_simulated
from tests.gpu.test_replayer import pair, reasons
from tests.support import assert_same

pytestmark = pytest.mark.gpu

LAYERS = 8


@pytest.fixture(autouse=True)
def on_sm_90(on_a_gpu):
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("programmatic dependent launch needs sm_90")


@pytest.fixture
def launched(monkeypatch, new_process):
    """Whether each launch of a generated kernel was a dependent one."""
    kinds, stock = [], triton_api.launcher

    def launcher(*args):
        *both, arguments = stock(*args)
        return (*(lambda *given, kind=kind: (kinds.append(kind), both[kind](*given)) for kind in (0, 1)), arguments)

    monkeypatch.setattr(triton_api, "launcher", launcher)
    return kinds


def steps(m, x, state, count, weight=lambda m, index: m.w):
    for index in range(LAYERS):
        x = F.linear(x, weight(m, index)).tanh()
    state.index_copy_(0, count, x[:1])
    count += 1
    return x + state.sum(0)


def run(function=steps, rows=(1, 1, 1), tune=False):
    """Checks each call, and so that the comparison's own replays left the state as it was."""
    model, untouched = pair(function, kernels="triton", tune=tune)
    ours, theirs = ([randn(len(rows), 8).zero_(), torch.zeros(1, dtype=torch.long, device="cuda")] for _ in range(2))
    for count in rows:
        x = randn(count, 8)
        assert_same((model(x, *ours), ours), (untouched(x, *theirs), theirs))
    return model, ours


def test_a_capture_with_equal_results_is_kept(launched, graphs):
    model, state = run()
    assert launched == [0] * 2 * LAYERS + [1] * 2 * LAYERS
    assert (graphs.captures, graphs.replays, reasons(model)) == (1, 2, "")
    if not REAL:
        state[1].zero_()
        with simgpu.counted() as asked:
            model(randn(1, 8), *state)
        assert (asked["graphs"], asked["dependent"]) == (1, LAYERS)


@pytest.mark.parametrize(("times", "tune", "kind"), [([2, 1], True, 1), ([1, 2], True, 0), ([], False, 1)], ids=str)
def test_it_must_be_the_faster_unless_nothing_is_timed(monkeypatch, launched, times, tune, kind):
    """The plain capture gets the first of the `times`."""
    turns = itertools.cycle(times)
    monkeypatch.setattr(dependent, "elapsed", lambda run, stock=dependent.elapsed: (stock(run), next(turns))[1])
    model, _ = run(tune=tune)
    assert (launched[-LAYERS:], reasons(model)) == ([kind] * LAYERS, "")


def test_one_comparison_serves_sizes_up_to_the_next_power_of_two(launched, graphs):
    run(rows=(3, 3, 4, 4))
    assert (graphs.captures, launched[-2 * LAYERS :]) == (2, [0] * LAYERS + [1] * LAYERS)


@pytest.mark.parametrize("rows", [1, 40])
def test_a_kernel_that_would_read_a_computed_weight_early_is_launched_plainly(launched, rows):
    run(lambda *args: steps(*args, weight=lambda m, index: m.w.flip(0) if index == 3 else m.w), [rows] * 2)
    assert launched[-LAYERS:] == [int(index != 3 or rows > 16) for index in range(LAYERS)]


def test_so_is_one_whose_weight_the_graph_writes(launched):
    def function(m, *args):
        m.w.mul_(0.9)
        return steps(m, *args)

    run(function)
    assert not any(launched)


@pytest.mark.parametrize("fault", ["its results differed", "it raised RuntimeError"])
def test_a_fault_turns_it_off_for_good(monkeypatch, new_process, graphs, fault):
    stock, faults = overlap.plain_or_dependent, []

    def broken(*arguments):
        faults.append(arguments)
        if "raised" in fault:
            raise RuntimeError("the driver is too old")

    monkeypatch.setattr(overlap, "plain_or_dependent", lambda plain, _, *others: stock(plain, broken, *others))
    model, _ = run(rows=(3, 3, 9, 9))
    assert f"no programmatic dependent launch: {fault}" in reasons(model)
    assert (graphs.captures, len(faults)) == (2, 1 if "raised" in fault else LAYERS)


def test_a_large_state_is_not_copied_for_it(monkeypatch, launched):
    monkeypatch.setattr(trial, "MAX_RESTORED_BYTES", 64)
    assert "writes too much" in reasons(run()[0])
    assert launched == [0] * 2 * LAYERS


@slow_when_simulated
def test_every_kernel_of_a_decode_step_is_a_dependent_launch_and_the_cache_is_not_copied(monkeypatch, launched):
    monkeypatch.setattr(trial, "MAX_RESTORED_BYTES", 64)
    untouched = models.build("llama", layers=1).cuda()
    model = optimized(untouched, kernels="triton", compiler="eager", tune=False)
    settings = {"input_ids": torch.tensor([[5]], device="cuda"), "max_new_tokens": 5, "eos_token_id": None}
    tokens = [(torch.manual_seed(0), each.generate(**settings, do_sample=True))[1] for each in (model, untouched)]
    assert torch.equal(*tokens)
    assert (launched[-6:], reasons(model)) == ([1] * 6, "")
