"""Under DDP a graph is cut into pieces for the all-reduces, and never through a fusion group."""

import copy
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

import fxfuse
from fxfuse.runtime.schedules import launches
from testbed.models import build, padded_batch
from tests.support import STRICT, Block, assert_same, swept


def with_checkpoints(model):
    model.gradient_checkpointing_enable()
    return model.train()


def under_autocast(model):
    model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)
    return model


def train(mesh, name, through, compiler, prepare):
    """Two steps, beside the same model without DDP. The ranks have one batch, so the mean of their gradients is its."""
    options, group, reduced_after = STRICT | {"compiler": compiler}, mesh.get_group(), []
    checkpoints = 2 * (prepare is with_checkpoints)  # no cut goes through one, so three pieces take two layers
    model, alone = (prepare(build(name, layers=checkpoints or 1)) for _ in range(2))
    fxfuse.optimize(alone, **options)
    # Each of q, k, v, gate and up fills a bucket.
    wrapped = DistributedDataParallel(model, process_group=group, bucket_cap_mb=1 / 128)

    def reduce(state, bucket):
        reduced_after.append(len(ours))
        return allreduce_hook(state, bucket)

    wrapped.register_comm_hook(group, reduce)
    if through == "optimize":
        fxfuse.optimize(model, **options)
    else:
        wrapped = torch.compile(wrapped, backend="fxfuse", options=options, dynamic=True)
    for length in (5, 7):
        batch = padded_batch(alone, 2, length) | {"use_cache": False}
        reduced_after.clear()
        with launches() as ours, mock.patch("torch.distributed._DEFAULT_FIRST_BUCKET_BYTES", 1024):
            wrapped(**batch).logits.square().mean().backward()
        with launches() as theirs:
            alone(**batch).logits.square().mean().backward()
        under_ddp, without = (Counter(launch.spec for launch in each) for each in (ours, theirs))
        # A cut after a checkpoint saves its result, so the backward pass need not recompute its last product.
        spared = [spec.skeleton for spec in (without - under_ddp).elements()]
        assert (under_ddp - without, spared) == ({}, ["matmul"] * checkpoints)
        assert_same(*([parameter.grad for parameter in each.parameters()] for each in (model, alone)))
    assert len(set(reduced_after)) >= 3 and reduced_after[0] < len(ours) * 0.6, (reduced_after, len(ours))
    if through == "optimize":
        report = fxfuse.report(model)
        assert report.graphs >= 3 and report.graph_breaks == []
        assert report.remarks == fxfuse.report(alone).remarks


@pytest.mark.parametrize(
    ("ranks", "case"),
    [
        pytest.param(1, ("llama", "optimize", "eager", copy.copy), marks=pytest.mark.oldest, id="optimize"),
        swept(2, ("llama", "backend", "eager", copy.copy), id="backend"),
        swept(1, ("gpt2", "backend", "inductor", copy.copy), id="tied weights"),
        swept(1, ("llama", "optimize", "inductor", with_checkpoints), id="checkpoints"),
        swept(1, ("llama", "optimize", "eager", under_autocast), id="autocast"),
    ],
)
def test_ddp_launches_the_same_kernels_and_reduces_during_the_backward_pass(on_ranks, ranks, case):
    on_ranks(ranks, train, *case)


def train_with_labels(mesh, keep_logits):
    whole = build("llama", layers=1)
    model = fxfuse.optimize(copy.deepcopy(whole), kernels="torch", strict=True, keep_logits=keep_logits)
    wrapped = DistributedDataParallel(model, process_group=mesh.get_group(), bucket_cap_mb=1 / 16)
    for length in (5, 7):
        tokens = padded_batch(whole, 2, length)["input_ids"]
        with mock.patch("torch.distributed._DEFAULT_FIRST_BUCKET_BYTES", 1024):
            outputs = [each(tokens, labels=tokens, use_cache=False) for each in (wrapped, whole)]
        sum(output.loss for output in outputs).backward()
    assert_same(*([parameter.grad for parameter in each.parameters()] for each in (model, whole)))
    assert fxfuse.report(model).graphs >= 3
    return outputs[0].logits is not None and outputs[0].logits.grad_fn.name()


@pytest.mark.sweep
@pytest.mark.parametrize("keep_logits", [True, False])
def test_the_loss_runs_outside_inductor(on_ranks, keep_logits):
    assert on_ranks(1, train_with_labels, keep_logits) == [keep_logits and "FusedOpBackward"]


def uncommon_steps(m, x):
    """A constant, and a tensor that is written after a place at which a cut would otherwise fall."""
    kept = F.linear(x, m.a).cumsum(0) * torch.tensor([1.0, 2.0] * 256)
    x = F.linear(kept.cos(), m.b)
    kept = kept + x
    later = F.linear(x, m.c)
    kept[0] = 0
    return F.linear(F.linear(later + kept, m.d), m.e) + torch.tensor([3.0, 4.0] * 256)


def train_uncommon_steps(mesh, disable):
    whole = Block(uncommon_steps, **dict.fromkeys("abcde", (512, 512)))
    model = fxfuse.optimize(copy.deepcopy(whole), kernels="torch", strict=True, disable=disable)
    wrapped = DistributedDataParallel(model, process_group=mesh.get_group(), bucket_cap_mb=1)
    for rows in (3, 4):
        x = torch.randn(rows, 512) / 100
        for each in (wrapped, whole):
            each(x).square().mean().backward()
    assert_same(*([parameter.grad for parameter in each.parameters()] for each in (model, whole)))
    return fxfuse.report(model).graphs


@pytest.mark.sweep
@pytest.mark.parametrize("disable", [(), ("projection", "mlp")])
def test_a_graph_is_cut_only_where_its_values_can_cross_even_if_nothing_is_fused(on_ranks, disable):
    assert on_ranks(1, train_uncommon_steps, disable)[0] >= 3
