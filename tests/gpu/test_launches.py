"""What Inductor launches around the generated kernels does not grow with a decoder's depth."""

import contextlib
import copy
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code

import fxfuse
from benchmarks import launch_counts
from fxfuse.runtime.schedules import launches
from testbed import models
from testbed.models import step_inputs
from tests import simgpu
from tests.support import STRICT, Block, assert_same, swept

pytestmark = pytest.mark.gpu

FILLED, SLOTS = 8, 32
# Only torch 2.11 took exponential time over a deep model.
LLAMAS = [("llama", 16, 4)] if torch.__version__ < "2.12" else [("llama", 3, 4), swept("llama", 16, 4)]


def pair(name, layers):
    """A tiny model, untouched and optimised."""
    model = models.build(name, layers=layers).cuda()
    options = {"kernels": "triton", "tune": False, "cuda_graphs": False, "strict": True}
    return model, fxfuse.optimize(copy.deepcopy(model), **options)


def other_work(call, layers):
    """All but our kernels: the calls in Inductor's code, and on the simulator every launch and copy that it saw."""
    with launch_counts.inductor_calls() as counts:
        call()
    work = counts.copy()
    with launches() as seen:
        if simgpu.ACTIVE:
            with simgpu.counted() as asked:
                call()
            work += asked - Counter(triton=len(seen))
        else:
            call()
    assert sum(launch.spec.skeleton == "attention" for launch in seen) == layers
    return work


def state(cache):
    return [(layer.keys, layer.values, layer.cumulative_length) for layer in cache.layers]


def decode_work(name, layers, count):
    """Also checks `count` steps, in which the layers write at different positions."""
    untouched, model = pair(name, layers)
    steps = [step_inputs(model, torch.ones(1, FILLED + n, device="cuda").long(), SLOTS) for n in range(count)]
    ours, *_ = [step.pop("past_key_values") for step in steps]
    for index, layer in enumerate(ours.layers):
        layer.cumulative_length -= index % 5
    theirs, logits = copy.deepcopy(ours), []

    def advance():
        logits.append(model(**steps[len(logits)], past_key_values=ours).logits)

    work = other_work(advance, layers)
    while len(logits) < count:
        advance()
    assert_same(logits, [untouched(**step, past_key_values=theirs).logits for step in steps])
    assert_same(state(ours), state(theirs))
    return work


@pytest.mark.parametrize(
    ("name", "depth", "most"),
    [*LLAMAS, swept("gpt2", 3, 3), swept("gptj", 12, 4), swept("qwen3", 4, 4), swept("neox", 4, 4)],
)
def test_a_further_layer_adds_nothing_to_a_decode_step(name, depth, most):
    """The embedding, the mask's spans, the rotary tables and the counters take one launch each.

    Sixteen layers show a compile time that grows exponentially with the depth.
    """
    shallow, deep = decode_work(name, 2, count=4), decode_work(name, depth, count=2)
    assert deep == shallow
    assert 0 < deep["Inductor"] < most
    assert deep.keys() <= {"Inductor", "triton", "torch"}  # so no cache is copied
    assert deep["torch"] <= 1  # the counters


@pytest.mark.sweep
@pytest.mark.parametrize("slots", [32, 300, 20_000])
def test_a_decoder_layer_is_five_launches_at_any_cache_length(slots):
    counts = []
    for layers in (2, 3):
        model = models.build("llama", layers=layers).cuda()
        step = step_inputs(model, torch.ones(1, min(slots - 20, 280), device="cuda").long(), slots)
        fxfuse.optimize(model, **STRICT, tune=False, cuda_graphs=False)
        model(**step)
        with launches() as seen, simgpu.counted() if simgpu.ACTIVE else contextlib.nullcontext(Counter()) as asked:
            model(**step)
        assert all((each.tile.splits > 1) == (slots > 256) for each in seen if each.spec.skeleton == "attention")
        counts.append((len(seen), asked["triton"] + asked["torch"] + asked["cublas"] + asked["copies"]))
    assert [two - one for one, two in zip(*counts, strict=True)] == [5, 5 * simgpu.ACTIVE]


def prefill_work(name, kind, layers):
    untouched, model = pair(name, layers)
    inputs, results = models.padded_batch(model, 2, 9), []

    def run(model):
        if kind == "generate":  # into a static cache, with dynamic sizes
            return model.generate(**inputs, max_new_tokens=1, do_sample=False)
        mask = inputs["attention_mask"] if kind == "padded" else None
        return model(inputs["input_ids"], attention_mask=mask, use_cache=False).logits

    work = other_work(lambda: results.append(run(model)), layers)
    assert_same(results, [run(untouched)] * 2)
    return work


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        (name, kind) if (name, kind) == ("llama", "generate") else swept(name, kind)
        for name in models.DECODERS
        for kind in ("generate", "padded", "plain")
    ],
)
def test_a_further_layer_adds_nothing_to_a_prefill(name, kind):
    shallow, deep = (prefill_work(name, kind, layers) for layers in (2, 3))
    assert deep == shallow
    assert deep["Inductor"] > deep["library"] == 0


@pytest.mark.sweep
def test_the_benchmark_counts_both_sides():
    ours, stock = (launch_counts.count("gpt2", "decode", 1, fused=fused) for fused in (True, False))
    assert (ours["library"], stock["library"], stock["generated"]) == (0, 6, 0)  # with the vocabulary's product
    assert ours["generated"] == 5 + 1  # the last norm is in the head's kernel
    assert stock["Inductor"] > ours["Inductor"] > 0


@pytest.mark.sweep
@pytest.mark.parametrize("between", ["nothing", "a write to the positions", "positions from the last layer"])
def test_a_layers_own_table_is_looked_up_early_only_if_nothing_changes_it(between):
    def forward(self, x, tables, positions):
        for table in tables:
            cos, sin = table[positions].chunk(2, -1)
            q = x * cos + torch.cat([-x[..., 8:], x[..., :8]], -1) * sin
            x = F.scaled_dot_product_attention(q, x, x)
            if between == "a write to the positions":
                positions.add_(1)
            elif between == "positions from the last layer":
                positions = x[0, 0].argmax(-1)
        return x

    x, tables = torch.randn(2, 2, 4, 16, device="cuda"), [torch.randn(16, 32, device="cuda") for _ in range(3)]
    model = fxfuse.optimize(Block(forward), kernels="triton", tune=False, cuda_graphs=False, strict=True)
    with launches() as seen:
        result, (code,) = run_and_get_code(model, x, tables, torch.arange(4, device="cuda"))
    assert_same(result, forward(None, x, tables, torch.arange(4, device="cuda")))
    assert [launch.spec.query is not None for launch in seen] == [True] * 3
    assert ("triton_for_" in code) == (between == "nothing")
