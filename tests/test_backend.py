import subprocess
import sys

import pytest
import torch
import torch._inductor.compile_fx

import fxfuse
from fxfuse.backend import backend
from testbed.models import build, padded_batch
from tests.support import assert_same, observe, swept

OPTIONS = {"kernels": "triton", "strict": True}


@pytest.mark.parametrize(
    ("name", "others"),
    [("llama", {"heads": 1}), swept("gpt2", {}), swept("bert", {"row": 4, "matmul": 6})],
)
def test_under_inductor_a_second_shape_does_not_recompile(name, others):
    model = build(name, layers=1)
    compiled = torch.compile(model, backend="fxfuse", dynamic=True, options=OPTIONS)
    for stance, shape in (("default", (3, 9)), ("fail_on_recompile", (5, 14))):
        inputs = padded_batch(model, *shape)
        with torch.compiler.set_stance(stance):
            ran = observe(compiled, **inputs)
        assert_same(ran.output, observe(model, **inputs).output)
        assert ran.kernels == {"row": 3, "matmul": 5, "attention": 1} | others


@pytest.mark.oldest
def test_optimize_with_its_defaults_takes_sizes_that_were_equal_by_chance():
    model = build("bert", layers=1)
    batches = [padded_batch(model, *shape) for shape in ((4, 4), (3, 11))]
    expected = [observe(model, **inputs).output for inputs in batches]
    fxfuse.optimize(model, strict=True)
    assert_same([observe(model, **inputs).output for inputs in batches], expected)
    report = fxfuse.report(model)
    assert (report.graphs, {remark.kind for remark in report.remarks}) == (1, {"fused"})


def test_it_is_found_with_no_import(tmp_path):
    script = """
import sys, torch
model, x = torch.nn.Linear(8, 8), torch.randn(3, 8)
assert "fxfuse" not in sys.modules
compiled = torch.compile(model, backend="fxfuse", options={"kernels": "triton", "compiler": "eager", "strict": True})
from fxfuse.runtime.schedules import launches
with torch.no_grad(), launches() as launched:
    torch.testing.assert_close(compiled(x), model(x))
assert len(launched) == 1
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=tmp_path)


@pytest.mark.oldest
def test_parameters_stay_static_inputs_and_the_mode_reaches_inductor(monkeypatch):
    """Otherwise CUDA graphs would copy every weight on every call."""
    seen = []

    def inner_compile(gm, example_inputs, static_input_idxs, **_):
        seen.append((list(static_input_idxs), torch._inductor.config.triton.cudagraphs))
        return torch._functorch.aot_autograd.make_boxed_func(gm.forward)

    stock = torch._inductor.compile_fx.compile_fx
    monkeypatch.setattr(
        torch._inductor.compile_fx, "compile_fx", lambda *a, **k: stock(*a, **k | {"inner_compile": inner_compile})
    )
    model = torch.nn.Sequential(torch.nn.LayerNorm(8), torch.nn.Linear(8, 8))
    with torch._functorch.config.patch(enable_autograd_cache=False):
        for compiler in ("inductor", backend):
            observe(torch.compile(model, backend=compiler, mode="reduce-overhead"), torch.randn(3, 8))
            torch.compiler.reset()
    assert seen[0] == seen[1]
    assert (len(seen[0][0]), seen[0][1]) == (4, True)


def test_a_bad_option_names_the_valid_ones():
    with pytest.raises(Exception, match="the options are 'kernels'"):
        torch.compile(torch.nn.Linear(2, 2), backend="fxfuse", options={"fast": True})(torch.randn(2))


def cond(x):
    return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))


def mapped(x):
    return torch.vmap(torch.vmap(lambda row: torch.nn.functional.layer_norm(row, (4,)) * 2))(x[None])[0]


@pytest.mark.oldest
@pytest.mark.parametrize(("middle", "compiler"), [(cond, "eager"), (mapped, "eager"), (mapped, "inductor")])
def test_the_neighbours_of_a_higher_order_op_or_a_vmap_fuse(middle, compiler):
    linear, x = torch.nn.Linear(4, 4), torch.randn(4, 4)

    def function(x):
        return linear(middle(linear(x)))

    ran = observe(torch.compile(function, backend="fxfuse", options=OPTIONS | {"compiler": compiler}), x)
    assert_same(ran.output, observe(function, x).output)
    assert ran.kernels == {"matmul": 2}


@pytest.mark.parametrize(
    ("middle", "reason"),
    [
        (torch.vmap(lambda row: row.mul_(2)), "inside a vmap"),
        (lambda x: torch.func.jvp(torch.sin, (x,), (x,))[1], "transform"),
    ],
)
def test_other_transforms_are_declined_whole(middle, reason):
    linear, x = torch.nn.Linear(4, 4).requires_grad_(False), torch.randn(4, 4)
    compiled = torch.compile(lambda x: middle(linear(x)), backend="fxfuse", options=OPTIONS | {"compiler": "eager"})
    with pytest.warns(fxfuse.UnfusedWarning, match=reason):
        assert_same(observe(compiled, x).output, middle(linear(x)))
