"""Others wrap `forward`, replace it, and put back what they saved."""

import copy
import functools
import types

import pytest
import torch
from accelerate import cpu_offload_with_hook
from accelerate.hooks import remove_hook_from_module
from torch import nn

import fxfuse
from tests.support import STRICT, assert_same, observe
from tests.usage.pairs import Pair, mlp, rows, unfused_reasons


def offload(model):
    """As diffusers' `enable_model_cpu_offload`, which a pipeline runs again at the end of each call."""
    if hasattr(model, "_hf_hook"):
        remove_hook_from_module(model, recurse=True)
    return cpu_offload_with_hook(model, torch.device("cpu"))[0]


def optimize(model):
    return fxfuse.optimize(model, **STRICT)


@pytest.mark.oldest
@pytest.mark.parametrize("steps", [(offload, optimize), (optimize, offload), (optimize, offload, optimize)])
def test_every_call_of_an_offloaded_model_is_fused(steps):
    model = mlp()
    expected = observe(rows, model).output
    for step in steps:
        step(model)
    for _ in range(3):
        ran = observe(rows, model)
        assert_same(ran.output, expected)
        assert (ran.kernels["matmul"], fxfuse.is_optimized(model)) == (2, True)
        offload(model)
    report = fxfuse.report(model)
    assert (report.graphs, report.graph_breaks, unfused_reasons(model)) == (1, [], [])

    twin = copy.deepcopy(model)
    ran = observe(rows, fxfuse.restore(model))
    assert_same(ran.output, expected)
    assert not ran.kernels and hasattr(model, "_hf_hook")
    remove_hook_from_module(model)
    assert model.forward == types.MethodType(nn.Sequential.forward, model)
    assert observe(rows, twin).kernels["matmul"] == 2


def put_back(model):
    model.forward = functools.partial(nn.Sequential.forward, model)


def saved_but_not_called(model):
    model.saved, model.forward = model.forward, lambda x: nn.Sequential.forward(model, x)


def named_after_it(model):
    model.forward = functools.wraps(model.forward)(lambda x: nn.Sequential.forward(model, x))


@pytest.mark.parametrize(
    "replace", [put_back, saved_but_not_called, named_after_it, lambda model: delattr(model, "forward")]
)
def test_a_model_whose_forward_was_replaced_is_not_optimized(replace):
    model = optimize(mlp())
    assert observe(rows, model).kernels
    replace(model)
    assert not observe(rows, model).kernels
    assert not fxfuse.is_optimized(model)
    assert "forward has been replaced" in str(fxfuse.report(model))
    assert observe(rows, optimize(model)).kernels
    assert fxfuse.is_optimized(model) and unfused_reasons(model) == []


def test_a_container_is_not_optimized_once_a_child_is_not():
    models = optimize(nn.ModuleList([mlp(), mlp()]))
    put_back(models[1])
    assert [fxfuse.is_optimized(each) for each in (models, *models)] == [False, True, False]
    assert [remark.module for remark in fxfuse.report(models).remarks] == ["1"]


def in_a_closure(model):
    inner = model.forward
    model.forward = lambda x: inner(x)


def in_an_attribute(model):
    model.inner, model.forward = model.forward, types.MethodType(lambda self, x: self.inner(x), model)


class Wrapper:
    def __init__(self, model):
        self.inner, model.forward = model.forward, self

    def __call__(self, x):
        return self.inner(x)


def test_a_model_whose_forward_was_wrapped_is_still_optimized():
    pair = Pair(mlp())
    for wrap in (in_a_closure, in_an_attribute, Wrapper, offload):
        wrap(pair.ours)
        assert pair.check(rows)["matmul"] == 2
        assert fxfuse.is_optimized(pair.ours) and unfused_reasons(pair.ours) == []
