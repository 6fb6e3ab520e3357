"""The next call sees every change to the model."""

import gc
import weakref

import pytest
import torch
from torch import nn

import fxfuse
from fxfuse.frontend import dispatch
from fxfuse.runtime.accuracy import in_fp32
from testbed.models import build, padded_batch
from tests.support import Block, assert_same, observe
from tests.usage.pairs import Pair, mlp, rows, unfused_reasons


def other_state(model):
    return {name: tensor + torch.randn_like(tensor) / 4 for name, tensor in model.state_dict().items()}


def tripled(module, args, output):
    return output * 3


def hooked(module):
    module.register_forward_hook(tripled)
    return module


def with_other_strides(model):
    model[1].weight.data = torch.randn(8, 16).T


# Each with the graphs that it may add.
CHANGES = {
    "in place": (lambda model: model[1].weight.detach().mul_(2), 0),
    "through data": (lambda model: model[0].bias.data.add_(1), 0),
    "new data": (lambda model: setattr(model[4].weight, "data", torch.randn(8, 16)), 0),
    "parameter": (lambda model: setattr(model[1], "bias", nn.Parameter(torch.ones(16))), 0),
    "like submodule": (lambda model: model.__setitem__(1, nn.Linear(8, 16)), 0),
    "state": (lambda model: model.load_state_dict(other_state(model)), 0),
    "assigned state": (lambda model: model.load_state_dict(other_state(model), assign=True), 0),
    "submodule with a hook": (lambda model: model.__setitem__(2, hooked(nn.GELU())), 1),
    "other submodule": (lambda model: model.__setitem__(2, nn.SiLU()), 1),
    "strides": (with_other_strides, 1),
    "train": (lambda model: model.train(), 1),
    "eval": (lambda model: model.eval(), 0),
}


@pytest.mark.oldest
def test_one_change_after_another_is_seen():
    pair = Pair(nn.Sequential(*mlp(), *mlp(), *mlp()).eval())
    pair.check(rows)
    for name, (edit, allowed) in CHANGES.items():
        before, graphs = pair.expected, pair.graphs
        pair.change(edit)
        assert pair.check(rows)["matmul"] >= 6, name
        assert not torch.allclose(pair.expected, before), name
        assert (name, pair.graphs - graphs) == (name, allowed)


@pytest.mark.oldest
def test_another_dtype_and_back():
    pair = Pair(mlp())
    pair.check(rows)
    pair.change(lambda model: model.to(torch.bfloat16))
    x = torch.randn(3, 8).bfloat16()
    ran = observe(pair.ours, x)
    assert_same(ran.output, observe(pair.theirs, x).output, in_fp32(pair.theirs, (x,)))
    assert ran.kernels == {"matmul": 2}
    pair.change(lambda model: model.float())
    pair.check(rows)
    assert pair.graphs == 2


@pytest.mark.oldest
def test_a_dtype_that_only_the_weights_show():
    """torch 2.11's own guards miss this one, and Inductor's code would read the new bytes as the old type."""
    pair = Pair(nn.Sequential(nn.Embedding(9, 8), nn.Sequential(nn.Linear(8, 8))))
    for dtype in (torch.float32, torch.float32, torch.float16):
        ran = observe(pair.ours.to(dtype), torch.arange(9))
        assert (ran.output.dtype, ran.kernels) == (dtype, {"matmul": 1})
    assert pair.graphs == 2


def test_a_move_to_another_device_and_back():
    """The meta device is the only other one here. The GPU check has the real move."""
    pair = Pair(mlp())
    pair.check(rows)
    with torch.no_grad():
        assert pair.ours.to("meta")(torch.empty(3, 8, device="meta")).is_meta
    pair.ours.to_empty(device="cpu").load_state_dict(pair.theirs.state_dict())
    assert pair.check(rows) == {"matmul": 2}


def test_resized_embeddings_stay_tied():
    pair = Pair(build("gpt2", layers=1))
    ids = padded_batch(pair.ours)["input_ids"]
    pair.check(lambda model: model(ids, use_cache=False))
    pair.change(lambda model: model.resize_token_embeddings(120, mean_resizing=False))
    pair.change(lambda model: model.get_input_embeddings().weight.data[100:].normal_())
    assert pair.check(lambda model: model(ids + 21, use_cache=False))["attention"] == 1
    assert pair.actual.logits.shape[-1] == 120
    assert pair.ours.lm_head.weight is pair.ours.transformer.wte.weight


@pytest.mark.oldest
@pytest.mark.parametrize(
    "add",
    [
        lambda model: model[1].register_forward_hook(tripled),
        lambda model: model[4].register_forward_pre_hook(lambda module, args: args[0] + 1),
    ],
    ids=["after", "before"],
)
def test_a_hook_comes_and_goes_and_compiles_only_once(add):
    pair = Pair(mlp())
    pair.check(rows)
    plain = pair.expected
    for _ in range(2):
        handles = pair.change(add)
        pair.check(rows)
        assert not torch.allclose(pair.actual, plain)
        for handle in handles:
            handle.remove()
        pair.check(rows)
    assert pair.graphs == 2


def test_a_global_hook_and_the_models_own():
    pair = Pair(mlp())
    pair.check(rows)
    pair.change(hooked)
    pair.check(rows)
    assert pair.graphs == 1
    with nn.modules.module.register_module_forward_hook(tripled):
        pair.check(rows)
    pair.check(rows)
    assert pair.graphs == 2


def test_a_hook_on_a_module_that_the_model_does_not_register():
    model = Block(lambda m, x: m.hidden[0](x))
    model.hidden = [nn.Linear(8, 8)]
    pair, x = Pair(model), torch.randn(3, 8)
    pair.check(lambda model: model(x))
    pair.change(lambda model: hooked(model.hidden[0]))
    pair.check(lambda model: model(x))


@pytest.mark.oldest
def test_a_hook_that_collects_outputs_does_not_compile_for_ever(monkeypatch):
    monkeypatch.setattr(dispatch, "MAX_HOOK_RECOMPILES", 2)
    pair, seen = Pair(nn.Sequential(Block(lambda m, x: x @ m.w, w=(8, 8)), nn.LayerNorm(8))), {}

    def collect(model):
        outputs = seen[model] = []
        return model[1].register_forward_hook(lambda module, args, output: outputs.append(output))

    handles = pair.change(collect)
    with pytest.warns(fxfuse.UnfusedWarning, match="a hook makes every call compile") as warned:
        for _ in range(6):
            pair.check(rows)
    assert_same(seen[pair.ours], seen[pair.theirs])
    assert (len(seen[pair.ours]), pair.graphs, len(warned), len(unfused_reasons(pair.ours))) == (6, 3, 1, 1)
    for handle in handles:
        handle.remove()
    assert pair.check(rows) == {"matmul": 1, "row": 1}


def test_a_quiet_hook_is_not_blamed_for_calls_that_differ(monkeypatch):
    monkeypatch.setattr(dispatch, "MAX_HOOK_RECOMPILES", 1)
    pair = Pair(nn.Sequential(nn.Identity(), hooked(nn.Linear(8, 8))))
    assert [pair.check(lambda model, count=count: rows(model, count)) for count in (3, 1)] == [{"matmul": 1}] * 2


@pytest.mark.sweep
def test_under_inductor_dropout_draws_eagers_numbers_and_a_bad_index_names_itself():
    pair, ids = Pair(nn.Sequential(nn.Embedding(9, 8), *mlp()).train(), compiler="inductor"), torch.arange(9)
    pair.check(lambda model: (model(ids), torch.rand(3)))
    with torch.no_grad(), pytest.raises((IndexError, RuntimeError), match="index out of"):
        pair.ours(ids + 1)
    pair.change(lambda model: model.eval()[2].weight.data.mul_(2))
    assert pair.check(lambda model: model(ids)) == {"matmul": 2}


@pytest.mark.sweep
def test_a_hook_that_reads_a_value_breaks_the_graph_but_not_the_model():
    pair, norms, graphs = Pair(build("gpt2", layers=1)), [], []
    inputs = padded_batch(pair.ours) | {"use_cache": False}

    def note(module, args, output):
        norms.append(output.norm().item())

    pair.change(lambda model: model.transformer.h[0].mlp.register_forward_hook(note))
    for _ in range(8):
        assert pair.check(lambda model: model(**inputs))["attention"] == 1
        graphs.append(pair.graphs)
    assert norms[1::2] == pytest.approx(norms[::2], rel=1e-4)
    assert graphs[-1] == graphs[0]


def test_a_removed_submodule_is_freed_before_the_next_call():
    pair = Pair(nn.Sequential(nn.Identity(), nn.Linear(8, 8), mlp()))
    pair.check(rows)
    weight = weakref.ref(pair.ours[2][1].weight)
    pair.change(lambda model: model.__delitem__(2))
    gc.collect()
    assert weight() is None
    assert pair.check(rows) == {"matmul": 1}


@pytest.mark.oldest
def test_a_model_that_is_unfrozen_gets_its_gradients():
    pair = Pair(nn.Sequential(nn.Identity(), nn.Linear(8, 8), mlp()).requires_grad_(False))
    rows(pair.ours), rows(pair.ours)
    pair.change(lambda model: model[2].requires_grad_(True))
    pair.change(lambda model: rows(model).sum().backward())
    assert_same(pair.ours[2][1].weight.grad, pair.theirs[2][1].weight.grad)
    pair.check(rows)
