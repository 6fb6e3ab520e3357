"""Changed weights under lower precision, where calls are replayed and CUDA's `foreach` kernels write unseen."""

import copy
import functools
import warnings
from unittest import mock

import pytest
import torch

import fxfuse
from fxfuse.backend import backend
from fxfuse.integrations.generation import loop
from fxfuse.weights import extra_inputs
from testbed import models
from tests.gpu.support import CUDA, batches, randn, slow_when_simulated
from tests.support import STRICT

pytestmark = pytest.mark.gpu

INT8 = STRICT | {"kernels": "torch", "precision": "int8"}
SGD = {"weight_decay": 0.0, "momentum": 0.0, "lr": 1.0, "dampening": 0.0}
SGD |= {"nesterov": False, "maximize": False, "is_first_step": True}


def linears():
    return torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(8))).to(CUDA)


def fused_step(weight):
    optimiser = torch.optim.SGD([weight], lr=1.0, fused=True)
    weight.grad = 2 * weight
    optimiser.step()
    optimiser.zero_grad()


NEGATIONS = {
    "in place": torch.Tensor.neg_,
    "data": lambda weight: weight.data.neg_(),
    "data of a state_dict's tensor": lambda weight: weight.detach().data.neg_(),
    "new data": lambda weight: setattr(weight, "data", -weight),
    "foreach": lambda weight: torch._foreach_neg_([weight.data]),
    "a fused step": fused_step,
}


def outputs_for_both_signs(model, x):
    twin = fxfuse.optimize(copy.deepcopy(model), **INT8, cuda_graphs=False)
    first = twin(x)
    twin[3].weight.neg_()
    return first, twin(x)


def test_a_replay_sees_each_change(graphs):
    model, x = linears(), randn(5, 8)
    expected = outputs_for_both_signs(model, x)
    fxfuse.optimize(model, **INT8)(x)
    for count, (name, negate) in enumerate(NEGATIONS.items(), 1):
        negate(model[3].weight)
        assert torch.equal(model(x), expected[count % 2]), name
        with graphs.replaying(at_least=2), mock.patch.object(extra_inputs, "quantise", None):
            assert all(torch.equal(model(x), expected[count % 2]) for _ in range(2)), name


@pytest.mark.parametrize("cause", ["shares its memory", "inference_mode", "has a gradient"])
def test_a_weight_that_could_change_unseen_is_quantised_on_every_call_with_a_warning(graphs, cause):
    model, x = linears(), randn(5, 8)
    expected = outputs_for_both_signs(model, x)
    with torch.inference_mode(cause == "inference_mode"), torch.no_grad():
        model = fxfuse.optimize(copy.deepcopy(model), **INT8)
        weight = model[3].weight
        weight.grad = torch.zeros_like(weight) if cause == "has a gradient" else None
        held = weight.data if cause == "shares its memory" else weight
        with pytest.warns(UserWarning, match=f"on every call.*{cause}"):
            for count in range(4):
                assert torch.equal(model(x), expected[count % 2])
                torch._fused_sgd_([held], [2 * held], [], **SGD)
    assert (graphs.captures, graphs.replays) == (1, 3)


def test_a_capture_of_the_callers_own_warns():
    model, x = fxfuse.optimize(linears(), **INT8, cuda_graphs=False), randn(5, 8)
    model(x)
    with pytest.warns(UserWarning, match="its replays will not see a change"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        model(x)


def test_dynamo_still_traces_data():
    model = fxfuse.optimize(linears(), **INT8)
    model(randn(5, 8))
    doubled = torch.compile(lambda weight: weight.data * 2, backend="eager", fullgraph=True)(model[3].weight)
    assert torch.equal(doubled, model[3].weight * 2)


@slow_when_simulated
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_code_from_inductor_leaves_the_weights_alone(mode):
    compiler = functools.partial(backend, mode=mode, options=INT8 | {"compiler": "inductor"})
    model, x = torch.compile(linears(), backend=compiler), randn(5, 8)
    first = model(x).clone()
    with mock.patch.object(extra_inputs, "quantise", None):
        assert all(torch.equal(model(x), first) for _ in range(3))


def test_the_steps_of_generate_see_a_change(graphs):
    model = fxfuse.optimize(models.build("llama", layers=1).to(CUDA), **INT8)
    settings = batches(model)[0] | {"max_new_tokens": 7, "pad_token_id": 0, "eos_token_id": None, "do_sample": True}

    def tokens():
        torch.manual_seed(0)
        with graphs.replaying(at_least=4):
            return model.generate(**settings).tolist()

    weight = model.model.layers[0].mlp.down_proj.weight
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "fxfuse")
        before = tokens()
        weight.mul_(-64)
        changed = tokens()
        weight.data.div_(-64)
        assert tokens() == before != changed
        torch._foreach_mul_([weight.data], -64)
        assert tokens() == changed


@slow_when_simulated
def test_later_steps_see_what_a_streamer_changes(graphs, monkeypatch):
    monkeypatch.setattr(
        loop.HostCopy, "is_ready", lambda self: False
    )  # so that timing does not decide when a step runs
    model = fxfuse.optimize(models.build("llama", layers=1).to(CUDA), **INT8)
    settings = batches(model)[0] | {"max_new_tokens": 8, "pad_token_id": 0, "eos_token_id": None, "do_sample": True}
    weight = model.model.layers[0].mlp.down_proj.weight

    def tokens():
        torch.manual_seed(0)
        streamer = mock.Mock()
        streamer.put.side_effect = lambda _: streamer.put.call_count == 6 and weight.data.mul_(-64)
        streamer.end.side_effect = lambda: weight.div_(-64)
        return model.generate(**settings, streamer=streamer).tolist()

    with graphs.replaying(at_least=6):
        ours = tokens()
    fxfuse.optimize(model, **INT8, cuda_graphs=False)
    assert ours == tokens()
