"""The report says what really runs."""

import ast
import re
import typing
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxfuse
from fxfuse.reports.remarks import Kind
from fxfuse.reports.text import code_at
from tests.mixtures import block_of
from tests.support import STRICT, Block, check, observe, swept
from tests.usage.pairs import mlp, rows

N = 8
ROOT = Path(__file__).parents[2]


def unfused(remarks):
    return [(remark.rule, remark.module) for remark in remarks if remark.kind != "fused"]


def broken(m, x):
    x = F.linear(x, m.a)
    torch._dynamo.graph_break()
    return F.linear(x, m.a)


@pytest.mark.oldest
def test_a_running_model_shows_its_graphs_and_its_breaks():
    model = fxfuse.optimize(Block(broken, a=(N, N)), **STRICT)
    assert str(fxfuse.report(model)) == "Nothing has been compiled yet."
    for count, graphs in ((3, 2), (1, 4)):
        assert observe(model, torch.randn(count, N)).kernels == {"matmul": 2}
        lines = str(fxfuse.report(model)).splitlines()
        assert lines[-1] == f"{graphs} graphs, with 1 graph break."
        assert [line.rpartition(": ")[2] for line in lines if "test_report.py:" in line] == [
            "torch._dynamo.graph_break()"
        ]
    assert fxfuse.report(model).graph_breaks == fxfuse.explain(model, torch.randn(3, N)).graph_breaks


def test_a_call_that_raises_leaves_no_break():
    model = fxfuse.optimize(mlp(), **STRICT)
    with pytest.raises(RuntimeError):
        model(torch.randn(3, N + 1))
    observe(rows, model)
    assert str(fxfuse.report(model)).endswith("\n1 graph, with 0 graph breaks.")


@pytest.mark.oldest
@pytest.mark.parametrize("layers", [None, swept(2, id="in a loop")])
@pytest.mark.parametrize("reentrant", [False, swept(True)])
def test_a_checkpoint_with_a_graph_break_inside_has_a_remark(reentrant, layers):
    def once(m, x):
        return checkpoint(broken, m, F.linear(x, m.b), use_reentrant=reentrant)

    def looped(m, x):
        for _ in range(layers):
            x = checkpoint(broken, m, x, use_reentrant=reentrant)
        return m.head(x)

    model, x = Block(looped if layers else once, a=(N, N), b=(N, N)), torch.randn(3, N, requires_grad=True)
    model.head = Block(lambda m, x: F.linear(x, m.a), a=(N, N))
    fxfuse.optimize(model, **STRICT)(x).sum().backward()
    for report in (fxfuse.report(model), fxfuse.explain(model, x)):
        (remark,) = (remark for remark in report.remarks if remark.rule == "checkpoint")
        assert (remark.kind, code_at(remark.source)) == ("declined", "torch._dynamo.graph_break()")


def test_a_checkpoint_beside_a_graph_break_has_none():
    def function(m, x):
        return broken(m, checkpoint(F.linear, x, m.a, use_reentrant=False))

    assert unfused(check(Block(function, a=(N, N)), torch.randn(3, N)).remarks) == []


@pytest.mark.parametrize("spelling", ["batched_mm", swept("eager"), swept("grouped_mm")])
def test_explain_reports_a_mixture_as_optimize_does(spelling):
    block, x = block_of("glm4_moe", spelling), torch.randn(2, 5, 32)
    explained = fxfuse.explain(block, x)
    observe(fxfuse.optimize(block, **STRICT), x)
    for report in (explained, fxfuse.report(block)):
        assert [(each.module, each.reason) for each in report.remarks if each.rule in ("router", "experts")] == [
            ("gate", "top 3 of 12, groups, renormalised"),
            *[("experts", "2 routed linears in one launch + activation")] * 2,
            ("experts", "routed linear + weighted sum + residual add"),
        ]


def attend(q):
    return F.scaled_dot_product_attention(q, q, q)


def rotated(m, x):
    angles = torch.arange(N)[:, None] * torch.linspace(0.1, 1, N)
    q = F.linear(x, m.a)[1:]
    return q * angles.cos() + torch.cat([-q[..., N // 2 :], q[..., : N // 2]], -1) * angles.sin()


@pytest.mark.parametrize(
    ("function", "rule", "reason", "left"),
    [
        (lambda m, x: F.linear(x, m.a)[1:].relu() * 2, "elementwise", "relu, mul: slice comes between", "relu"),
        (lambda m, x: F.linear(x, m.a).lgamma(), "elementwise", "no kernel computes this lgamma", "lgamma"),
        (lambda m, x: attend(x) * x.sigmoid(), "elementwise", "its input has no epilogue", "mul"),
        (lambda m, x: F.linear(x, m.a).cumsum(1).tanh(), "elementwise", "its input comes from cumsum", "tanh"),
        (lambda m, x: F.linear(x, m.a).cumsum_(1).tanh(), "elementwise", "its input comes from cumsum_", "tanh"),
        (lambda m, x: F.linear(x.tanh(), m.a), "elementwise", "no kernel comes before it", "tanh"),
        (lambda m, x: F.linear(x.expand(2, 3, N, N), m.a) * x[:2, None], "elementwise", "has other rows", "mul"),
        (lambda m, x: rotated(m, x).cumsum(1), "rotary", "does not go straight to a fused attention", "cat"),
    ],
)
def test_steps_that_a_layer_leaves_to_torch_have_a_remark(function, rule, reason, left):
    ran = check(nn.Sequential(Block(function, a=(N, N))), torch.randn(3, N, N))
    (remark,) = (remark for remark in ran.remarks if remark.kind != "fused")
    assert (remark.kind, remark.rule, remark.module) == ("declined", rule, "0")
    assert reason in remark.reason and remark.source.startswith(__file__)
    assert left in ran.work


def test_a_layer_has_no_remark_for_copies_constants_or_integers():
    def function(m, x):
        return attend(x).clone(), F.linear(torch.ones_like(x), m.a).argmax(-1) + 1, torch.frexp(F.linear(x, m.a))[0]

    assert unfused(check(nn.Sequential(Block(function, a=(N, N))), torch.randn(3, N, N)).remarks) == []


def test_a_layer_has_no_remark_for_its_tables_or_for_a_part_of_a_missed_formula():
    def function(m, x):
        q = attend(rotated(m, x))
        return (q @ q.mT / 3).softmax(-2) @ q

    ran = check(nn.Sequential(Block(function, a=(N, N))), torch.randn(3, N, N))
    assert (unfused(ran.remarks), "arange" in ran.work) == ([("attention", "0")], True)


def test_an_op_that_rewrite_has_fused_is_not_another_librarys():
    x = torch.randn(3, N)
    inner = fxfuse.rewrite(torch.fx.symbolic_trace(nn.Sequential(nn.Linear(N, N))), [x], **STRICT)
    ran = check(nn.Sequential(inner, nn.Linear(N, N)), x)
    assert (ran.kernels, unfused(ran.remarks)) == ({"matmul": 2}, [])


def test_the_api_page_names_every_kind_and_rule():
    rules = set(fxfuse.options.RULES)
    for file in (ROOT / "fxfuse").rglob("*.py"):
        for call in ast.walk(ast.parse(file.read_text())):
            if isinstance(call, ast.Call) and getattr(call.func, "id", "") in ("Remark", "Miss", "remark"):
                given = [*call.args[1:2], *(keyword.value for keyword in call.keywords if keyword.arg == "rule")]
                words = [node.value for each in given for node in ast.walk(each) if isinstance(node, ast.Constant)]
                rules.update(word for word in words if str(word).isidentifier())
    page = (ROOT / "docs/guide/api.md").read_text()

    def first_column(title):
        table = page.partition(f"\n| {title} |")[2].partition("\n\n")[0]
        return {name for row in table.splitlines()[2:] for name in re.findall(r"`(\w+)`", row.split("|")[1])}

    assert (first_column("Kind"), first_column("Rule")) == (set(typing.get_args(Kind)), rules)
