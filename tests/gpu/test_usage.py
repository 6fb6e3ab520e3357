"""That an optimised model is still the user's model, where devices and CUDA graphs have a say. All in fp32."""

import copy
import warnings
from functools import partial

import peft
import pytest
import torch
import transformers
from torch import nn

import fxfuse
from benchmarks import serving
from fxfuse.runtime.schedules import launches
from fxfuse.runtime.tuning import tuner
from testbed import models
from tests.gpu.support import (
    CUDA,
    REAL,
    batches,
    build,
    cases,
    generated,
    optimized,
    reserved,
    rows,
    setbacks,
    slow_when_simulated,
    stack,
)
from tests.support import assert_same

pytestmark = pytest.mark.gpu


class Twins:
    def __init__(self, graphs, untouched, **options):
        self.graphs, self.theirs, self.ours = graphs, untouched, optimized(untouched, kernels="triton", **options)
        self.launched = []

    def change(self, edit):
        results = []
        for model in (self.ours, self.theirs):
            torch.manual_seed(1)
            results.append(edit(model))
        return results

    def check(self, use, replays=2):
        """Enough calls for one to run as usual, one to be captured, and one to be replayed."""
        with self.graphs.replaying(at_least=replays), launches() as seen:
            for _ in range(3):
                assert_same(*self.change(use))
        self.launched += seen
        assert generated(self.launched if replays else seen)  # a replay repeats what an earlier check may have seen

    @property
    def setbacks(self):
        return setbacks(fxfuse.report(self.ours))


def scaled_state(model):
    return {name: tensor * 1.1 for name, tensor in model.state_dict().items()}


def test_each_change_after_a_replay_is_seen(graphs):
    twins, x, handles = Twins(graphs, stack(), compiler="inductor" if REAL else "eager"), rows(5), []
    edits = [
        lambda model: None,
        lambda model: model[1].weight.data.mul_(1.5),
        lambda model: setattr(model[1], "bias", nn.Parameter(model[1].bias + 1)),
        lambda model: model.__setitem__(4, nn.Linear(x.shape[1], x.shape[1], device=CUDA)),
        lambda model: model.load_state_dict(scaled_state(model)),
        lambda model: model.load_state_dict(scaled_state(model), assign=True),
        lambda model: handles.append(model[1].register_forward_hook(lambda module, args, output: output * 3)),
        lambda model: handles.pop(0).remove(),
        lambda model: model.half().float(),
        lambda model: setattr(model[1].weight, "data", model[1].weight.data.T),
    ]
    for edit in edits:
        twins.change(edit)
        twins.check(lambda model: model(x))
    assert twins.setbacks == []


@slow_when_simulated
def test_a_model_moves_between_devices(graphs):
    """To the CPU and back, and to a second GPU and across both where there is one."""
    twins, x = Twins(graphs, stack()), rows(5)
    others = [torch.device("cuda", 1)] * (torch.cuda.device_count() > 1)
    for device in (CUDA, torch.device("cpu"), *others, CUDA):
        twins.change(lambda model, device=device: model.to(device))
        twins.check(lambda model: model(x.to(model[1].weight.device)), replays=2 * (device.type == "cuda"))
    with warnings.catch_warnings(action="ignore", category=fxfuse.UnfusedWarning):
        assert_same(nn.DataParallel(twins.ours)(x), twins.theirs(x))
    assert twins.setbacks == []


@slow_when_simulated
def test_a_copy_has_its_own_graphs_and_a_deleted_model_frees_its_weights(graphs):
    twins, x = Twins(graphs, stack()), rows(5)
    twins.check(lambda model: model(x))
    first, twins.ours = twins.ours, copy.deepcopy(twins.ours)
    first[1].weight.zero_()
    twins.check(lambda model: model(x))
    weights = sum(parameter.nbytes for parameter in first.parameters())
    reserved()
    before = torch.cuda.memory_allocated()
    del first
    reserved(), reserved()  # the first collection makes Dynamo drop the graphs, which the second frees
    assert before - torch.cuda.memory_allocated() >= weights
    twins.check(lambda model: model(x))
    assert twins.setbacks == []


def test_ctrl_c_during_a_tuning_and_during_a_capture(monkeypatch, graphs, new_process):
    twins, x = Twins(graphs, stack(), compiler="eager"), rows(5)

    def interrupt(*_):
        raise KeyboardInterrupt

    for fault in ((tuner, "disagreement", interrupt), (graphs, "error", KeyboardInterrupt)):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(*fault)
            twins.ours(x), twins.ours(x)
    twins.check(lambda model: model(x))
    assert twins.setbacks == []


@pytest.mark.sweep
def test_lora_adapters_are_merged_switched_and_disabled(graphs):
    twins = Twins(graphs, build("llama", "fp32"), compiler="inductor" if REAL else "eager")
    config = partial(peft.LoraConfig, r=4, target_modules="all-linear", init_lora_weights=False)
    inputs, base = batches(twins.ours)[0] | {"use_cache": False, "logits_to_keep": 1}, twins.ours
    twins.ours, twins.theirs = twins.change(lambda model: peft.get_peft_model(model, config()).eval())
    edits = [
        lambda model: None,
        lambda model: model.merge_adapter(),
        lambda model: model.unmerge_adapter(),
        lambda model: (model.add_adapter("other", config()), model.set_adapter("other"), model.eval()),
        lambda model: model.disable_adapter_layers(),
    ]
    for edit in edits if REAL else edits[:2]:
        twins.change(edit)
        twins.check(lambda model: model(**inputs))
    assert setbacks(fxfuse.report(base)) == []


SCORED = {"return_dict_in_generate": True, "output_logits": True, "eos_token_id": None, "pad_token_id": 0}
MODES = {
    "beams": {"num_beams": 2},
    "static": {"cache_implementation": "static"},
    "lookup": {"prompt_lookup_num_tokens": 2},
}


@pytest.mark.sweep
@pytest.mark.parametrize("mode", cases(always=["beams"], exhaustive=MODES))
def test_transformers_own_loops_keep_outputs_from_step_to_step(graphs, mode):
    twins = Twins(graphs, build("gpt2", "fp32"), compiler="inductor" if REAL else "eager")
    inputs = models.padded_batch(twins.ours, 1 if mode == "lookup" else 3, 37) | {"max_new_tokens": 8 if REAL else 2}
    twins.check(lambda model: model.generate(**inputs, **SCORED, **MODES[mode]), replays=2 * (mode == "static"))
    assert twins.setbacks == []


@pytest.mark.sweep
def test_an_encoders_output_outlasts_the_replays_that_follow_it(graphs):
    sizes = {"num_layers": 2} if REAL else {"num_layers": 1, "d_model": 32, "d_ff": 32, "d_kv": 16, "num_heads": 2}
    config = transformers.T5Config(**sizes, vocab_size=99, decoder_start_token_id=0)
    with CUDA:
        untouched = models.randomise(transformers.T5ForConditionalGeneration(config)).eval()
    twins = Twins(graphs, untouched, compiler="inductor" if REAL else "eager")
    inputs = batches(untouched)[0] | {"max_new_tokens": 6 if REAL else 2}
    twins.check(lambda model: model.generate(**inputs, **SCORED), replays=0)
    assert any(r.kind == "fused" and "encoder." in r.module for r in fxfuse.report(twins.ours).remarks)
    assert twins.setbacks == []


@pytest.mark.sweep
@pytest.mark.parametrize("workload", cases(always=["encoder"], exhaustive=serving.CACHES))
def test_varied_requests_stay_within_their_graphs_and_their_memory(workload):
    """Nothing is tuned, which would take too long."""
    model = models.build("bert" if workload == "encoder" else "llama", layers=1).to(CUDA)
    options = {"tune": False} if REAL else {"kernels": "torch", "compiler": "eager"}
    if workload == "encoder":
        served = serving.encoder(model, 500 if REAL else 40, **options)
    else:
        served = serving.generation(model, workload, **options)
    assert served.passed, served
