"""Where a fused graph is cut, and what runs without a compiler. Each compiled piece runs as it is, to save time."""

import copy
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import fxfuse
from fxfuse.codegen.kernel import Linear
from fxfuse.frontend import compiler
from fxfuse.passes.history import OpCall
from fxfuse.passes.pieces import blocks_per_piece
from fxfuse.private import dynamo
from tests.support import Block, assert_same

X = torch.linspace(-2, 3, 24).sin().view(3, 8)


@pytest.fixture
def cut(monkeypatch):
    """Runs `function`, and returns its pieces in order: "e" for an eager one, and "c" for a compiled one."""
    seen = []

    def spy(*args, stock=compiler.cut_into_pieces):
        seen[:] = stock(*args)
        return list(seen)

    def run(function, *others, trains=False, x=X, **options):
        model = Block(function, w=(8, 8))
        ours = fxfuse.optimize(copy.deepcopy(model), kernels="triton", strict=True, **options)
        own, theirs = copy.deepcopy(others), copy.deepcopy(others)
        with torch.set_grad_enabled(trains):
            assert_same([ours(x.clone(), *own), own], [model(x.clone(), *theirs), theirs])
        return "".join("e" if piece.is_eager else "c" for piece in seen)

    monkeypatch.setattr(compiler, "cut_into_pieces", spy)
    monkeypatch.setattr(dynamo, "inductor", lambda gm, *_: gm.forward)
    return run


def product(m, x):
    return F.linear(x, m.w).tanh()


@pytest.mark.parametrize(
    ("step", "pieces"),
    [
        (lambda y: y[1:].t(), "e"),
        (lambda y: y.t().reshape(-1).view(4, 6)[1], "e"),
        (lambda y: y.view(torch.int32)[1:].view(torch.float32).t().contiguous(), "e"),
        (lambda y: y.chunk(2, 1)[1].t().contiguous(), "e"),
        (lambda y: y.cumsum(0), "ec"),
        (lambda y: y.t().to(torch.float64), "ec"),
        (lambda y: y.sort().values, "ec"),
        (lambda y: (y, torch.tensor([1.0, 2.0])[:1]), "ece"),
    ],
)
def test_only_kernels_and_views_need_no_compiler(cut, step, pieces):
    assert cut(lambda m, x: step(product(m, x))) == pieces


def test_a_write_goes_to_the_compiler(cut):
    assert cut(lambda m, x, out: out.copy_(product(m, x)), torch.zeros(3, 8)) == "ec"


def test_nothing_is_eager_in_training_or_under_autocast(cut):
    def function(m, x):
        return product(m, x.t().t()).cumsum(0).t()

    assert cut(function, trains=True) == ""
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        assert cut(lambda m, x: F.layer_norm(x.t(), [3]).cumsum(0).t()) == ""


def stacked(count, between=lambda y: y.cumsum(0)):
    def function(m, x):
        for _ in range(count):
            x = between(product(m, x))
        return x

    return function


@pytest.mark.parametrize(("count", "pieces"), [(3, ""), (5, "cccccc")])
def test_a_block_is_cut_out_once_it_repeats_three_times(cut, count, pieces):
    assert cut(stacked(count), trains=True) == pieces


@pytest.mark.parametrize(("count", "pieces"), [(8, ""), (14, "ccccc")])
def test_a_small_training_step_on_a_gpu_has_four_blocks_in_a_piece(cut, monkeypatch, count, pieces):
    monkeypatch.setattr(compiler, "_is_on_gpu", lambda inputs: True)
    assert cut(stacked(count), trains=True) == pieces


def test_a_large_one_has_one():
    x, weight = (torch.empty(rows, 8192, device="meta") for rows in (8192, 2048))
    op = SimpleNamespace(spec=SimpleNamespace(linears=lambda tensors: [Linear(*tensors, None)]))
    assert [blocks_per_piece([OpCall(op, (), (x[:rows], weight))] * 4) for rows in (512, 8192)] == [4, 1]


def test_torchs_own_repeats_are_not_cut_since_inductor_may_fuse_them(cut):
    assert cut(lambda m, x: product(m, x).cumsum(0).cumsum(0).cumsum(0).cumsum(0).cumsum(0), trains=True) == ""


def test_a_graph_with_a_size_that_depends_on_the_data_stays_whole(cut):
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert cut(lambda m, x: product(m, x)[x[:, 0] > 0]) == ""


def test_a_graph_that_writes_to_one_of_two_overlapping_inputs_stays_whole(cut):
    whole = torch.ones(4, 8)
    assert cut(lambda m, x, a, b: (a.add_(1).sum(), product(m, b)), whole[:3], whole[1:]) == ""


def test_a_graph_that_writes_to_a_result_of_autograd_stays_whole(cut):
    assert cut(lambda m, x: stacked(5)(m, x.mul_(2)), trains=True, x=X.clone().requires_grad_()) == ""


def test_no_cut_passes_through_a_tensor_that_is_written(cut):
    def function(m, x):
        total = x.cumsum(0)
        for _ in range(5):
            x = product(m, x)
            total[1:].add_(x[1:])
        return total

    assert cut(function) == ""
