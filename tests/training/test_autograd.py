"""What a user does with autograd around and between fused ops."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import fxfuse
from fxfuse.runtime.schedules import launches
from tests.support import STRICT, Block, check, observe, swept
from tests.training.support import check_step, leaves

pytestmark = pytest.mark.oldest
SHAPES = {"a": (8, 8), "b": (8, 8)}


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain):
        ctx.save_for_backward(gain)
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * -ctx.saved_tensors[0], None


def hooked(m, x):
    h = F.linear(x, m.a)
    same = h.view(h.shape)
    same.register_hook(lambda grad: grad * 3)
    return F.linear(F.gelu(same), m.b) + h


def stopped(m, x):
    with torch.no_grad():
        target, moved = F.linear(x * 2, m.a), x.transpose(0, 1)
    return F.linear(x * 2, m.b) * target + F.linear(moved.transpose(0, 1).clone(), m.a)


def clipped_in_place(m, x):
    h = F.linear(x, m.a)
    with torch.no_grad():
        h.clamp_(-0.5, 0.5)
    return F.linear(h, m.b)


def mlp(m, x):
    return F.linear(F.dropout(F.gelu(F.linear(x, m.a)), 0.5), m.b)


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: F.linear(F.gelu(Reversed.apply(F.linear(x, m.a), x.detach())), m.b),
        lambda m, x: F.linear((h := F.linear(x, m.a)) + (h.round() - h).detach(), m.b),
        hooked,
        stopped,
        clipped_in_place,
    ],
    ids=["autograd.Function", "straight through", "hook", "no_grad", "in place under no_grad"],
)
def test_what_steers_gradients_keeps_its_effect(function):
    ran = check_step(Block(function, **SHAPES), *leaves((8, 8)))
    assert ran.backward["matmul"] >= 3
    assert ran.heavy == {}


@pytest.mark.parametrize("compiler", ["eager", "inductor"])
def test_a_checkpoint_recomputes_on_kernels_with_the_same_mask(compiler):
    def function(m, x):
        return checkpoint(lambda x: mlp(m, Reversed.apply(x, x.detach())), x, use_reentrant=False) * 2

    ran = check_step(Block(function, **SHAPES), *leaves((8, 8)), options={"compiler": compiler})
    assert (ran.forward, ran.heavy) == ({"matmul": 2}, {})
    assert ran.backward["matmul"] > 4


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_an_optimised_module(reentrant):
    model, (x,), found = Block(mlp, **SHAPES), leaves((8, 8)), []
    for _ in range(2):
        torch.manual_seed(0)
        model.zero_grad()
        checkpoint(model, x, use_reentrant=reentrant).square().sum().backward()
        found.append([parameter.grad for parameter in model.parameters()])
        fxfuse.optimize(model, **STRICT)
    torch.testing.assert_close(*found)


def test_hooks_on_modules_and_parameters_run_and_gradients_accumulate():
    model, found = Block(lambda m, x: m.last(F.gelu(F.linear(x, m.a))), a=(8, 8)), []
    model.last = Block(lambda m, x: F.linear(x, m.b), b=(8, 8))
    model.a.register_hook(lambda grad: grad * 2)
    model.last.register_full_backward_hook(lambda module, grad_input, grad_output: (grad_input[0] * 3,))
    for _ in range(2):
        model.zero_grad()
        for rows in (4, 6):
            model(torch.ones(rows, 8).cumsum(1)).square().sum().backward()
        found.append([parameter.grad for parameter in model.parameters()])
        report = fxfuse.report(model) if fxfuse.is_optimized(model) else fxfuse.optimize(model, **STRICT)
    torch.testing.assert_close(*found)
    assert "fused" in {remark.kind for remark in report.remarks}


def test_what_a_kernel_keeps_may_be_written_afterwards():
    def block(m, x, mask):
        out = (x @ x.mT).masked_fill(mask.clone(), -1e4).softmax(-1) @ x
        out[0] = 0
        mask[1] = True
        return F.scaled_dot_product_attention(out, x, x, mask), mask.logical_not_()

    ran = check_step(Block(block), *leaves((8, 8)), torch.eye(8).bool())
    assert (ran.backward["attention_grad"], ran.heavy) == (2, {})


@pytest.mark.parametrize("with_loss", [False, True])
def test_a_product_from_pytorchs_ops_may_be_written_to(with_loss):
    def function(m, x):
        y = F.linear(x, m.a, m.b[0])
        return y, F.cross_entropy(y.flatten(0, 1), torch.arange(6)) if with_loss else 0

    model, x, found = Block(function, **SHAPES), torch.randn(2, 3, 8), []
    for _ in range(2):
        y, loss = model(x)
        found.append(torch.autograd.grad(y.div_(2).square().sum() + loss, model.a))
        fxfuse.optimize(model, **STRICT | {"kernels": "torch"})
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


def test_asking_for_a_gradient_under_no_grad_costs_no_fusion():
    ran = check(Block(lambda m, x: F.linear((x * 2).requires_grad_(), m.a), **SHAPES), torch.randn(8, 8))
    assert ran.kernels == {"matmul": 1}


def test_a_second_derivative_is_refused():
    model, (x,) = fxfuse.optimize(Block(mlp, **SHAPES), **STRICT), leaves((8, 8))
    with pytest.raises(RuntimeError, match=r"no second derivative.*fxfuse\.restore"):
        torch.autograd.grad(model(x).sum(), x, create_graph=True)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad])
def test_an_output_needs_gradients_only_if_eagers_does(mode):
    model = Block(lambda m, x: (F.linear(x, m.a), F.linear(x, m.b)), **SHAPES)
    model.b.requires_grad_(False)
    with mode():
        expected = [t.requires_grad for t in model(torch.ones(8, 8))]
        assert [t.requires_grad for t in fxfuse.optimize(model, **STRICT)(torch.ones(8, 8))] == expected


REFILLED = {
    "a boolean mask": lambda h, mask: F.scaled_dot_product_attention(h, h, h, mask[:, None] > 0),
    "a boolean input": lambda h, mask: F.scaled_dot_product_attention(h, h, h, mask[:, None].expand(-1, 8, -1)),
    "an added mask": lambda h, mask: (h @ h.mT + mask[:, None]).softmax(-1) @ h,
    "an addend": lambda h, mask: F.gelu(h + mask[:, None]),
    "a converted factor": lambda h, mask: F.layer_norm(h * mask[..., None].float(), (8,)),
}


@pytest.mark.parametrize(
    ("name", "dtype", "compiler"),
    [
        ("a boolean mask", torch.int64, "eager"),
        ("a boolean input", torch.bool, "eager"),
        swept("a boolean input", torch.bool, "inductor"),
        swept("a boolean mask", torch.int64, "inductor"),
        ("an added mask", torch.float32, "eager"),
        ("an addend", torch.float32, "eager"),
        ("a converted factor", torch.bool, "eager"),
    ],
)
def test_an_input_that_eager_does_not_keep_may_be_refilled_before_the_backward_pass(name, dtype, compiler):
    def block(m, x, mask):
        return REFILLED[name](F.linear(REFILLED[name](F.linear(x, m.a), mask), m.b), mask)

    model, x, found = Block(block, **SHAPES), torch.randn(2, 8, 8), []
    for _ in range(2):
        mask = (torch.arange(8) < torch.tensor([[5], [8]])).to(dtype)
        with launches() as seen:
            first = model(x, mask)
            second = model(x, mask.copy_(mask.flip(0)))
        found.append(torch.autograd.grad((first * x).sum() + second.sin().sum(), list(model.parameters())))
        fxfuse.optimize(model, **STRICT | {"compiler": compiler})
    assert seen
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


def rewritten(model, *inputs):
    return fxfuse.rewrite(torch.export.export(model, inputs).module(), list(inputs), kernels="triton", strict=True)


@pytest.mark.parametrize("entry", ["optimize", "rewrite"])
@pytest.mark.parametrize("is_parameter", [False, True])
def test_a_frozen_mask_may_be_refilled_behind_autograds_back(entry, is_parameter):
    def block(m, x, given):
        return F.scaled_dot_product_attention(h := F.linear(x, m.a), h, h, m.mask if is_parameter else given)

    model, x, causal = Block(block, a=(8, 8)), torch.randn(2, 8, 8), torch.ones(8, 8, dtype=torch.bool).tril()
    model.mask, given, found = torch.nn.Parameter(causal.clone(), requires_grad=False), causal.clone(), []
    for fuse in (lambda m, *_: m, rewritten if entry == "rewrite" else lambda m, *_: fxfuse.optimize(m, **STRICT)):
        for mask in (model.mask, given):
            mask.data.copy_(causal)
        with launches() as seen:
            output = fuse(model, x, given)(x, given)
        for mask in (model.mask, given):
            mask.data.copy_(causal.T)
        found.append(torch.autograd.grad(output.square().sum(), model.a))
    assert seen
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


def test_only_the_callers_tensors_are_copied_for_the_backward_pass():
    def made(x):
        return torch.arange(len(x))[:, None]

    def block(m, x, shift, residual):
        return (
            F.layer_norm(F.linear(x, m.a) + shift.cumsum(0) + residual + x.shape[0], (8,), m.gain)
            + shift[0]
            + made(x)
            + made(m.a).T
        )

    model = Block(block, a=(8, 8), gain=(8,))
    model.gain.requires_grad_(False)
    inputs = torch.randn(4, 8), torch.randn(4, 8), torch.randn(4, 8, requires_grad=True)
    graph = rewritten(model, *inputs)
    for function, trains, copies in ((graph, True, 2), (graph, False, 0), (fxfuse.optimize(model, **STRICT), True, 2)):
        function(*inputs)
        with torch.set_grad_enabled(trains), torch.profiler.profile() as trace:
            function(*inputs)
        assert sum(event.name.startswith("fxfuse::snapshot") for event in trace.events()) == copies


@pytest.mark.parametrize("compiler", ["eager", swept("inductor")])
def test_the_result_of_a_written_out_attention_may_be_written_to(compiler):
    model = Block(lambda m, x: (((h := F.linear(x, m.a)) @ h.mT).softmax(-1) @ h).mT, a=(8, 8))
    x, found = torch.randn(2, 8, 8), []
    for _ in range(2):
        with launches() as seen:
            found.append(torch.autograd.grad(model(x).add_(1).square().sum(), model.a))
        fxfuse.optimize(model, **STRICT | {"compiler": compiler})
    assert "attention" in {launch.spec.skeleton for launch in seen}
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("compiler", ["eager", "inductor"])
def test_a_checkpoint_updates_a_batch_norms_statistics_as_often_as_in_eager(compiler):
    theirs = Block(lambda m, x: checkpoint(lambda x: m.norm(F.linear(x, m.a)).sin(), x, use_reentrant=False), a=(8, 8))
    theirs.norm, x = torch.nn.BatchNorm1d(8), torch.randn(5, 8)
    ours = fxfuse.optimize(copy.deepcopy(theirs), **STRICT | {"compiler": compiler})
    with launches() as seen:
        for model in (theirs, ours) * 2:
            model(x).sum().backward()
    assert seen and ours.norm.num_batches_tracked == 4
    torch.testing.assert_close(
        [ours.state_dict(), ours.a.grad], [theirs.state_dict(), theirs.a.grad], rtol=1e-4, atol=1e-4
    )
    assert ("without Inductor" in str(fxfuse.report(ours))) == (compiler == "inductor")


@pytest.mark.parametrize("compiler", ["eager", swept("inductor")])
def test_a_dual_gradient_is_refused(compiler):
    model = fxfuse.optimize(Block(lambda m, x: F.linear(x, m.a).tanh(), a=(8, 8)), **STRICT | {"compiler": compiler})
    output = model(x := torch.randn(3, 8))
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="forward-mode AD cannot pass"):
        torch.autograd.grad(output, model.a, forward_ad.make_dual(x, x))


@pytest.mark.parametrize(
    ("function", "is_none"),
    [
        (lambda h, limit: torch.where(h > limit, h, 0.0), True),
        (lambda h, limit: (h @ h.mT).masked_fill(limit > 1, -1e4).softmax(-1) @ h, True),
        (lambda h, limit: torch.where(limit.expand(8, 8) > 0, h, 0.0), True),
        (lambda h, limit: h * limit.sign(), False),
    ],
    ids=["an epilogue", "a mask", "a copied matrix", "a step function"],
)
def test_a_parameter_that_is_only_compared_gets_no_gradient(function, is_none):
    """An optimiser would decay it if it got zeros."""
    model = Block(lambda m, x: function(F.linear(x, m.a), m.limit), a=(8, 8), limit=(1, 8))
    for _ in range(2):
        model.zero_grad()
        with launches() as seen:
            model(torch.randn(2, 8, 8)).sum().backward()
        assert (model.limit.grad is None) == is_none
        fxfuse.optimize(model, **STRICT)
    assert seen


def test_a_view_made_under_no_grad_keeps_the_flag_of_its_base():
    def block(m, x):
        h = F.linear(x, m.a)
        with torch.no_grad():
            return h, h[:1], h * 2

    model = Block(block, a=(8, 8))
    for _ in range(2):
        assert [(t.requires_grad, bool(t.grad_fn)) for t in model(torch.randn(3, 8))] == [(1, 1), (1, 0), (0, 0)]
        fxfuse.optimize(model, **STRICT)
    assert observe(model, torch.randn(3, 8)).kernels == {"matmul": 1}


def test_a_returned_view_of_an_input_is_not_the_input_itself():
    model = fxfuse.optimize(Block(lambda m, x: (F.linear(x, m.a), x[:].contiguous(), x.float()), a=(8, 8)), **STRICT)
    _, view, same = model(x := torch.randn(3, 8, requires_grad=True))
    assert view.grad_fn is not None and same is x
    assert [remark.kind for remark in fxfuse.report(model).remarks] == ["fused"]


def test_a_rewritten_graph_copies_a_written_input_only_for_gradients():
    model, x = (
        Block(lambda m, x, shift: (F.gelu(F.linear(x, m.a) + shift), shift.add_(1))[0], a=(8, 8)),
        torch.randn(4, 8),
    )
    graph = rewritten(model, x, x.clone())
    found = [torch.autograd.grad(each(x, x.clone()).sum(), model.a) for each in (model, graph)]
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)
    ran = observe(graph, x, x.clone())
    assert (ran.kernels, ran.work) == ({"matmul": 1}, {"add_": 1})
