"""`generate` on ranks that disagree: in their logits, their random states, their clocks and their stopping criteria."""

import concurrent.futures
import contextlib
import dataclasses
import threading
import time
import warnings

import pytest
import torch
import transformers

import fxfuse
from fxfuse.private import new_fake_mode
from fxfuse.runtime.tuning import progress
from fxfuse.sharding.state import ranks_of
from testbed.models import build, padded_batch
from tests.distributed import blocks
from tests.distributed.checks import ON_TORCH
from tests.distributed.ranks import warnings_of
from tests.distributed.test_clipping import Mlp

SETTINGS = {"max_new_tokens": 6, "min_new_tokens": 6}
MODES = [{}, {"do_sample": True}, {"num_beams": 2}, {"num_beams": 2, "do_sample": True}]


class StopsAt(transformers.StoppingCriteria):
    """It draws a random number too, which puts its rank's random state out of step."""

    def __init__(self, length):
        self.length = length

    def __call__(self, input_ids, scores):
        torch.rand(1)
        return torch.full((len(input_ids),), int(input_ids.shape[1] >= self.length))


class Compiles(transformers.StoppingCriteria):
    def __call__(self, input_ids, scores):
        if input_ids.shape[1] == 6:
            time.sleep(3)
            progress.compile_time.seconds += 3
        return torch.zeros(len(input_ids), dtype=torch.bool)


def with_near_ties(mesh):
    """Each token has a twin with the same logit, and the second rank rounds the twins' logits up by a last bit."""
    model = build("llama", layers=1).bfloat16()
    head = model.lm_head.weight.data
    head[50:99] = head[1:50]
    fxfuse.shard(model, mesh)
    if mesh.get_local_rank() == 1:
        head[50:] *= 1 + 2**-7
    return model, padded_batch(model, 2, 5) | SETTINGS


def disagreeing(mesh, optimized, stance):
    (model, inputs), rank = with_near_ties(mesh), mesh.get_local_rank()
    if rank in optimized:
        fxfuse.optimize(model, **ON_TORCH)
    torch.manual_seed(rank)
    results = []

    def generate(**settings):
        results.append(model.generate(**inputs, **settings).tolist())
        return len(results[-1][0])

    def run():
        if stance == "force_eager":  # it costs no compilation
            warnings.simplefilter("ignore", fxfuse.UnfusedWarning)
        for mode in MODES[: 2 if optimized else None]:
            assert generate(**mode) == 11
            theirs = [None, None]
            torch.distributed.all_gather_object(theirs, results[-1], mesh.get_group())
            assert theirs[0] == theirs[1]
            assert generate(**mode, stopping_criteria=[StopsAt(8)] * rank) == 8
            assert generate(**mode, max_time=1e-9 if rank else 1e9) == 6
        with concurrent.futures.ThreadPoolExecutor() as threads:
            threads.submit(generate, do_sample=True).result()

    with torch.compiler.set_stance(stance):
        assert [each for each in warnings_of(run) if "shard" in each] == []
    if rank in optimized:
        assert model.generate.caches.idle is not None  # the fast loop ran
        kinds = {remark.kind for remark in fxfuse.report(model).remarks}
        assert kinds == {"fused" if stance == "default" else "declined"}
    return results


@pytest.mark.parametrize(
    ("optimized", "stance"),
    [
        pytest.param((), "default", id="stock loops", marks=pytest.mark.oldest),
        pytest.param((1,), "force_eager", id="one fast loop"),
        pytest.param((1,), "default", id="one fused rank", marks=pytest.mark.sweep),
        pytest.param((0, 1), "default", id="two fused ranks", marks=pytest.mark.sweep),
    ],
)
def test_all_ranks_get_the_same_tokens_and_stop_in_the_same_step(on_ranks, optimized, stance):
    first, second = on_ranks(2, disagreeing, optimized, stance)
    assert first == second


def assisted(mesh):
    model, inputs = with_near_ties(mesh)
    inputs = SETTINGS | {"input_ids": inputs["input_ids"][:1]}
    torch.manual_seed(mesh.get_local_rank())
    helpers = ({"assistant_model": build("llama", layers=1)}, {"prompt_lookup_num_tokens": 2})
    return [model.generate(**inputs, **helper, **mode).tolist() for helper in helpers for mode in MODES[:2]]


@pytest.mark.sweep
def test_so_do_they_in_assisted_decoding(on_ranks):
    first, second = on_ranks(2, assisted)
    assert first == second


def while_one_compiles(mesh):
    model, inputs = with_near_ties(mesh)
    return model.generate(**inputs, max_time=2.5, stopping_criteria=[Compiles()] * mesh.get_local_rank()).shape[1]


@pytest.mark.sweep
def test_the_wait_for_a_rank_that_compiles_does_not_count_towards_max_time(on_ranks):
    assert on_ranks(2, while_one_compiles) == [11, 11]


class Gpus(threading.local):
    """Stands in for `torch.cuda`, in which each thread starts on device 0."""

    current = 0

    def __init__(self, states):
        self.states = states

    @contextlib.contextmanager
    def device(self, index):
        before, self.current = self.current, index
        yield
        self.current = before

    def get_rng_state(self):
        return self.states[self.current]

    def set_rng_state(self, state):
        self.states[self.current] = state


def from_a_new_thread(mesh):
    model, rank = fxfuse.shard(Mlp(), mesh, torch.randn(2, blocks.WIDTH)), mesh.get_local_rank()
    for module in model.modules():
        shard = vars(module)["_fxfuse_shard"]
        shard.ranks = dataclasses.replace(shard.ranks, device_type="cuda")
    with new_fake_mode():
        model.a.weight = torch.nn.Parameter(torch.empty(1, device=f"cuda:{rank + 1}"), requires_grad=False)
    states = {index: f"device {index} of rank {rank}" for index in range(3)}
    gpus = Gpus(states)
    with pytest.MonkeyPatch.context() as patch, concurrent.futures.ThreadPoolExecutor() as threads:
        patch.setattr(torch, "get_device_module", lambda _: gpus)
        threads.submit(lambda: fxfuse.sharding.coordination.sync_rng(ranks_of(model))).result()
    return states


def test_a_new_thread_shares_the_random_state_of_the_device_that_holds_the_weights(on_ranks):
    _, second = on_ranks(2, from_a_new_thread)
    assert second == {0: "device 0 of rank 1", 1: "device 1 of rank 1", 2: "device 1 of rank 0"}
