"""Each use that would not give one process's result warns, and the use next to it that is right does not."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel

import fxfuse
from testbed.models import build, padded_batch
from tests.distributed import blocks
from tests.distributed.checks import ON_TORCH, assert_same_outputs, loss_of
from tests.distributed.ranks import warnings_of
from tests.distributed.test_adapters import adapted

X = torch.randn(3, blocks.WIDTH, generator=torch.Generator().manual_seed(0))


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.act, self.centres = torch.nn.LayerNorm(blocks.WIDTH), torch.nn.GELU(), False
        self.a, self.z = torch.nn.Linear(blocks.WIDTH, 32), torch.nn.Linear(32, blocks.WIDTH)

    def forward(self, x, centre=False, dropout=0.0):
        hidden = self.act(self.a(self.norm(x)))
        return F.dropout(self.z(hidden - hidden.mean() if centre or self.centres else hidden), dropout)


def inputs(model, rank, is_wrong):
    model(X + rank * (1 if is_wrong else 1e-3))


def later_inputs(model, rank, is_wrong):
    for call in range(70):  # more than the store keeps
        model(X + call + 100 * rank * (is_wrong and call == 68))


def inputs_of_an_optimised_forward(model, rank, is_wrong):
    fxfuse.optimize(model, **ON_TORCH).forward(X + rank * is_wrong)


def input_shapes(model, rank, is_wrong):
    model(X[None] if is_wrong and rank else X)


def inputs_through_peft(model, rank, is_wrong):
    inputs(adapted(model, target_modules=["a"]), rank, is_wrong)


def seeds(model, rank, is_wrong):
    torch.manual_seed(rank)
    model(X, dropout=0.5 * is_wrong)


def argument(model, rank, is_wrong):
    model(X, is_wrong)


def integer_argument(model, rank, is_wrong):
    model(X, 2 * is_wrong)


def attribute(model, rank, is_wrong):
    model.centres = is_wrong
    model(X)


def hook(model, rank, is_wrong):
    (model.act if is_wrong else model.norm).register_forward_hook(lambda *_: None)
    model(X)


def clipping(model, rank, is_wrong):
    loss_of(model(X)).backward()
    gradients = [parameter.grad for parameter in model.parameters()]
    norm = torch.stack([g.norm() for g in gradients]).norm() if is_wrong else torch.nn.utils.get_total_norm(gradients)
    torch.nn.utils.clip_grads_with_norm_(model.parameters(), 0.1, norm)
    torch.optim.AdamW(model.parameters()).step()


def clipping_copies(model, rank, is_wrong):
    loss_of(model(X)).backward()
    torch.nn.utils.get_total_norm([p.grad.clone() for p in (model if is_wrong else model.norm).parameters()])


def distributed_checkpoint(model, rank, is_wrong):
    for planner in (dcp.DefaultSavePlanner(), dcp.DefaultLoadPlanner()):
        planner.set_up_planner((model if is_wrong else model.norm).state_dict())


def optimiser(model, rank, is_wrong):
    loss_of(model(X)).backward()
    (torch.optim.Adafactor if is_wrong else torch.optim.RMSprop)(model.parameters()).step()


def weights(model, rank, is_wrong):
    torch.manual_seed(0 if is_wrong else rank + 1)
    model.load_state_dict(model.state_dict() | {"a.weight": torch.randn_like(model.a.weight)})


def optimiser_state(model, rank, is_wrong):
    torch.manual_seed(3 if is_wrong else rank + 4)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    optimizer.state[model.a.weight]["momentum_buffer"] = torch.randn_like(model.a.weight)
    optimizer.step()


def both_ways(mesh, use):
    model = fxfuse.shard(Block(), mesh, X)
    return [warnings_of(use, copy.deepcopy(model), mesh.get_local_rank(), is_wrong) for is_wrong in (False, True)]


@pytest.mark.parametrize(
    ("use", "message"),
    [
        pytest.param(inputs, "were given different inputs (argument 0", marks=pytest.mark.oldest),
        (inputs_through_peft, "were given different inputs"),
        (later_inputs, "were given different inputs"),
        (inputs_of_an_optimised_forward, "were given different inputs"),
        (input_shapes, "were given different inputs"),
        (seeds, "drew different random numbers"),
        (argument, "centre is not what it was in the call that fxfuse.shard traced"),
        (integer_argument, "centre is not what it was"),
        (attribute, "centres is not what it was"),
        (hook, "act is inside a block"),
        pytest.param(clipping, "have different gradients on each", marks=pytest.mark.oldest),
        (clipping_copies, "the total norm differs between the ranks"),
        (distributed_checkpoint, "torch.distributed.checkpoint keeps only one rank's parts"),
        (optimiser, "Adafactor sees only this rank's part"),
        (weights, "the same values for their different parts of a.weight"),
        (optimiser_state, "their different parts of the state of SGD"),
    ],
)
def test_only_the_wrong_use_warns(on_ranks, use, message):
    right, wrong = (first + second for first, second in zip(*on_ranks(2, both_ways, use), strict=True))
    assert right == []
    assert wrong and all(message in each for each in wrong), wrong


def on_a_transformers_model(mesh):
    model = fxfuse.shard(build("gpt2", layers=1, attention="eager"), mesh)
    batch = padded_batch(model)
    other = batch | {"input_ids": batch["input_ids"].roll(mesh.get_local_rank())}
    calls = (batch | {"output_hidden_states": True}, other, batch | {"output_attentions": True})
    return [" ".join(warnings_of(model, **call)) for call in calls] + [
        " ".join(warnings_of(model.transformer, **other))
    ]


@pytest.mark.sweep
def test_other_tokens_and_attention_weights_warn(on_ranks):
    right, tokens, attentions, backbone = map("".join, zip(*on_ranks(2, on_a_transformers_model), strict=True))
    assert (right, "argument input_ids" in tokens, "its own heads only" in attentions) == ("", True, True)
    assert "argument input_ids" in backbone


def branching(mesh):
    return warnings_of(fxfuse.shard, blocks.SPLIT["branches on values"][0](), mesh, X)


def test_a_model_that_branches_on_values_warns_that_one_branch_was_seen(on_ranks):
    assert all("saw only the branches" in message for (message,) in on_ranks(2, branching))


def under_ddp(mesh):
    model = fxfuse.shard(Block(), mesh, X)
    before = model.a.weight.clone()
    with pytest.raises(ValueError, match="DistributedDataParallel cannot span ranks"):
        DistributedDataParallel(model, process_group=mesh.get_group())
    assert torch.equal(model.a.weight, before)


def test_ddp_among_the_ranks_of_the_mesh_is_an_error(on_ranks):
    on_ranks(2, under_ddp)


def inside_a_graph(mesh):
    whole = torch.nn.Sequential(Block(), torch.nn.Tanh())
    model = copy.deepcopy(whole)
    fxfuse.shard(model[0], mesh, X)
    if mesh.get_local_rank() == 0:
        fxfuse.optimize(model, **ON_TORCH)
    for x in (X, X + 1, X * 2):
        assert warnings_of(lambda x=x: assert_same_outputs(model(x), whole(x))) == []
    return fxfuse.report(model).graphs


@pytest.mark.sweep
def test_the_checks_break_no_graph_and_one_rank_may_skip_them(on_ranks):
    assert on_ranks(2, inside_a_graph) == [1, 0]
