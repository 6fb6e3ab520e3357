"""What a compiled graph would get wrong without a word."""

import threading
import warnings

import pytest
import torch
import torch.nn.functional as F

import fxfuse
from fxfuse.frontend import compiler
from tests.precision.support import Stack
from tests.support import STRICT, Block, assert_same, check, swept

pytestmark = pytest.mark.oldest

FAST = STRICT | {"kernels": "torch"}
X = torch.linspace(-1, 1, 96).view(3, 32)


def test_the_backend_sees_a_later_hook():
    model = Stack().requires_grad_(False)
    compiled = torch.compile(model, backend="fxfuse", options=FAST)
    compiled(X)
    model.up.register_forward_hook(lambda module, args, output: -output)
    assert_same(compiled(X), model(X))


def test_the_backend_sees_a_parameters_new_dtype():
    model = Block(lambda m, x: F.linear(x, m.a.float()), a=(8, 32)).requires_grad_(False)
    compiled = torch.compile(model, backend="fxfuse", options=FAST)
    for _ in range(2):
        compiled(X)
    model.double()
    assert_same(compiled(X), model(X))


def two_layers(m, x):
    return (hidden := F.gelu(F.linear(x, m.a))), F.linear(hidden, m.b)


@pytest.mark.parametrize("compiler", ["eager", swept("inductor")])
def test_a_later_hook_on_a_returned_intermediate_warns(compiler):
    model = fxfuse.optimize(Block(two_layers, a=(8, 32), b=(8, 8)), **FAST | {"compiler": compiler})
    for ask in (torch.Tensor.retain_grad, lambda tensor: tensor.register_hook(lambda grad: None)):
        hidden, last = model(X)
        ask(last)
        with warnings.catch_warnings(action="error"):
            last.sum().backward()
        hidden, last = model(X)
        ask(hidden)
        with pytest.warns(UserWarning, match="misses the gradient from those uses"):
            last.sum().backward()


@pytest.mark.parametrize("compiler", ["eager", swept("inductor")])
def test_asking_for_the_gradient_of_a_returned_intermediate_warns(compiler):
    model = fxfuse.optimize(Block(two_layers, a=(8, 32), b=(8, 8)), **FAST | {"compiler": compiler})
    hidden, last = model(X)
    with warnings.catch_warnings(action="error"):
        torch.autograd.grad(hidden.sum() + last.sum(), [last, model.a])
    for others in ([], [model.a]):
        hidden, last = model(X)
        with pytest.warns(UserWarning, match="misses the gradient from those uses"):
            torch.autograd.grad(last.sum(), [hidden, *others], allow_unused=True)


def test_a_returned_number_or_mask_is_not_watched():
    model = Block(lambda m, x: (mask := x > 0, rows := x.shape[0] + 1, F.linear(x * mask, m.a) * rows), a=(8, 32))
    assert_same(model(X), fxfuse.optimize(model, **FAST)(X))
    assert [remark.kind for remark in fxfuse.report(model).remarks] == ["fused"]


def compile_beside(work, monkeypatch, **options):
    """Another thread does `work` in the middle of a compilation."""

    def rewrite_graph(*args, stock=compiler.rewrite_graph, **kwargs):
        assert torch.compiler.is_compiling() or torch.__version__ < "2.14"
        asked.set()
        done.wait(60)
        return stock(*args, **kwargs)

    asked, done, finished = (threading.Event() for _ in range(3))
    other = threading.Thread(target=lambda: (asked.wait(60), work(), done.set(), finished.wait(600)))
    monkeypatch.setattr(compiler, "rewrite_graph", rewrite_graph)
    model = fxfuse.optimize(Stack().requires_grad_(False), **FAST | options)
    other.start()
    try:
        model(X)
    finally:
        finished.set()
        other.join()


@pytest.mark.filterwarnings("error:torch's global generator")
@pytest.mark.parametrize("compiler", ["eager", swept("inductor")])
def test_other_threads_do_not_take_themselves_to_be_compiling(monkeypatch, compiler):
    seen = []
    compile_beside(lambda: seen.append(bool(torch.compiler.is_compiling())), monkeypatch, compiler=compiler)
    assert (seen, torch.compiler.is_compiling()) == ([False], False)


def test_random_numbers_that_will_repeat_give_a_warning(monkeypatch):
    with pytest.warns(UserWarning, match="another thread drew meanwhile will repeat"):
        compile_beside(lambda: torch.rand(3), monkeypatch)


def test_a_module_that_is_built_after_a_graph_break():
    class Scaling(torch.nn.Module):
        def __init__(self):
            torch._dynamo.graph_break()
            super().__init__()

        def forward(self, x):
            return x * 2

    def function(m, x):
        return F.linear(Scaling()(x @ m.a), m.a)

    assert check(Block(function, a=(4, 4)), torch.randn(3, 4)).kernels == {"matmul": 2}
