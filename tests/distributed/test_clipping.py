import copy
import itertools
import math
import pickle

import pytest
import torch
from torch.nn.utils import clip_grad_norm_, get_total_norm  # before any model is sharded

import fxfuse
from tests.distributed import blocks
from tests.distributed.checks import ON_TORCH, assert_same_gradients, loss_of, own_part
from tests.distributed.test_adapters import adapted


def backward(x, *models):
    for model in models:
        loss_of(model(x)).backward()


def assert_clipped_alike(mesh, model, whole, **settings):
    norm, expected = (clip_grad_norm_(each.parameters(), 0.1, **settings) for each in (model, whole))
    torch.testing.assert_close(norm, expected, rtol=1e-4, atol=0)
    assert expected > 0.1
    assert_same_gradients(model, whole, lambda name, gradient: own_part(model, name, gradient, mesh))
    return norm.item()


def clipped(mesh, name):
    whole, x, norms = blocks.SPLIT[name][0](), torch.randn(3, 5, blocks.WIDTH), []
    model = fxfuse.shard(copy.deepcopy(whole), mesh, x)
    for norm_type, foreach in itertools.product((2, 1, 3.5, "inf", 0), (None, True, False)):
        backward(x, model, whole)  # onto the gradients that were clipped before
        norms.append(assert_clipped_alike(mesh, model, whole, norm_type=norm_type, foreach=foreach))
    for order in (2, -math.inf):
        ours, theirs = (get_total_norm([p.detach() for p in each.parameters()], order) for each in (model, whole))
        torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=0)
    torch.testing.assert_close(
        *(get_total_norm([p.grad.flatten() for p in each.parameters()]) for each in (model, whole))
    )
    torch.testing.assert_close(get_total_norm(model.z.weight.grad), whole.z.weight.grad.norm())
    return norms


@pytest.mark.parametrize(
    ("name", "size"),
    [
        pytest.param("packed groups", 4, marks=pytest.mark.oldest),  # two ranks hold each key and value head
        ("learned bias", 2),  # parameters outside the linears, some split and some not
        pytest.param("one key head", 2, marks=pytest.mark.sweep),
    ],
)
def test_every_rank_clips_by_the_norm_of_the_whole_model(on_ranks, name, size):
    first, *others = on_ranks(size, clipped, name)
    assert others == [first] * (size - 1)


class Mlp(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.z = torch.nn.Linear(blocks.WIDTH, 32), torch.nn.Linear(32, blocks.WIDTH)

    def forward(self, x):
        return self.z(self.a(x).relu())


def as_version_010_pickled_it(model):
    model = copy.deepcopy(model)
    for module in model.modules():
        vars(vars(module)["_fxfuse_shard"]).pop("module", None)
    return pickle.loads(pickle.dumps(model))


def clipped_after(mesh, change, folder):
    whole, x = Mlp(), torch.randn(3, blocks.WIDTH)
    model = fxfuse.shard(copy.deepcopy(whole).to("meta" if change == "load" else "cpu"), mesh, x)
    if change == "load":
        fxfuse.save(whole, own := folder / str(mesh.get_local_rank()))
        fxfuse.load(model, own)
    elif change == "lora":
        model, whole = (adapted(each, target_modules=["a", "z"]) for each in (model, whole))
    elif change == "optimize":
        fxfuse.optimize(model, **ON_TORCH)
    else:
        model = copy.deepcopy(model) if change == "deepcopy" else as_version_010_pickled_it(model)
    backward(x, model, whole)
    for parameter in (*model.parameters(), *whole.parameters()):
        parameter.grad = None if parameter.grad is None else parameter.grad * 2
    assert_clipped_alike(mesh, model, whole)
    assert change != "optimize" or {remark.kind for remark in fxfuse.report(model).remarks} == {"fused"}


@pytest.mark.parametrize(
    "change", ["load", "lora", "deepcopy", "old pickle", pytest.param("optimize", marks=pytest.mark.sweep)]
)
def test_clipping_follows_new_parameters_and_new_gradients(on_ranks, tmp_path, change):
    on_ranks(2, clipped_after, change, tmp_path)


def overflowed(mesh, fused):
    x = torch.randn(3, blocks.WIDTH)
    model, scaler = fxfuse.shard(Mlp(), mesh, x), torch.amp.GradScaler("cpu", init_scale=8.0)
    optimizer, moved = torch.optim.AdamW(model.parameters(), fused=fused), []
    for overflows in (True, False):
        before = model.z.bias.clone()
        optimizer.zero_grad()
        scaler.scale(loss_of(model(x))).backward()
        if overflows and mesh.get_local_rank() == 1:
            model.a.weight.grad[0, 0] = math.inf
        scaler.step(optimizer)
        scaler.update()
        moved.append(not torch.equal(model.z.bias, before))
    if mesh.get_local_rank() == 1:
        model.a.weight.grad[0, 0] = math.nan
    with pytest.raises(RuntimeError, match="non-finite"):
        clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=True)
    return moved, scaler.get_scale()


@pytest.mark.oldest
@pytest.mark.parametrize("fused", [False, True])
def test_an_overflow_on_one_rank_skips_the_step_on_all(on_ranks, fused):
    assert on_ranks(2, overflowed, fused) == [([False, True], 4.0)] * 2
