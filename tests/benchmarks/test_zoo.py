"""A fixed sample of `make zoo`, and the sweep's own judgement."""

import json

import pytest
import torch
import torch.nn.functional as F

import fxfuse
from benchmarks.zoo import __main__ as command
from benchmarks.zoo import page
from fxfuse.runtime.devices import Interpreter
from testbed import architectures, trial
from testbed.audit import leftovers, rewritten_graphs
from tests.mixtures import block_of
from tests.support import STRICT, Block, observe, swept

SAMPLE = {
    "causal/bloom": "ALiBi, interleaved q/k/v",
    "causal/gemma2": "soft caps, a window, (1 + w)",
    "causal/gpt_bigcode": "multi-query heads",
    "seq2seq/t5": "a relative bias, cross-attention",
    "image/dinov2": "layer scale",
}


@pytest.mark.parametrize("name", [name if name.endswith(("gemma2", "t5")) else swept(name) for name in SAMPLE])
def test_a_dense_architecture_is_right_and_fully_fused(name):
    verdict = trial.run(name)
    assert (verdict.status, verdict.kind, verdict.graphs, verdict.reasons) == ("right", trial.DENSE, 1, [])
    assert verdict.launches >= 10


@pytest.mark.parametrize("name", ["llama4_text", *map(swept, ("gpt_oss", "phimoe", "ergo", "deepseek_v2"))])
def test_a_mixture_of_experts_is_right_and_fully_fused(name):
    verdict = trial.run(f"causal/{name}")
    assert (verdict.status, verdict.kind, verdict.graphs, verdict.reasons) == ("right", trial.EXPERTS, 1, [])


@pytest.mark.parametrize("spelling", ["grouped_mm", swept("batched_mm")])
def test_the_audit_sees_experts_that_run_on_torch(spelling):
    with rewritten_graphs() as graphs:
        model = fxfuse.optimize(block_of("mixtral", spelling), **STRICT, disable="experts")
        observe(model, torch.randn(2, 3, 32))
    left = {each.what for gm in graphs for each in leftovers(gm.graph, {}, layers_only=False)}
    assert "a softmax is left to torch" in left
    assert left & {"a product is left to torch", "the experts' product is left to torch"}


def test_a_model_with_a_graph_break_is_not_fully_fused():
    class Branching(torch.nn.Linear):
        def forward(self, x):
            return F.linear(h, self.weight) if (h := F.linear(x, self.weight)).sum() else x

    verdict = trial.judge(Branching(4, 4), {"x": torch.randn(3, 4)})
    assert (verdict.status, verdict.graphs) == ("right", 2)
    assert "graph breaks" in verdict.reasons[0]


def test_a_wrong_kernel_is_noticed(monkeypatch):
    launch = Interpreter.launch
    monkeypatch.setattr(Interpreter, "launch", lambda *args: (launch(*args), args[2].outputs[0].mul_(1.01)))
    assert trial.run("image/vit").status == "wrong"


@pytest.mark.parametrize(
    ("function", "disable", "what"),
    [
        (lambda m, x: F.linear(x, m.a), "projection", "a product is left to torch"),
        (lambda m, x: F.layer_norm(x, (4,)), "norm", "a norm is left to torch"),
        (lambda m, x: F.scaled_dot_product_attention(x, x, x), "attention", "an attention is left to torch"),
        (lambda m, x: F.linear(x, m.a)[1:].relu(), None, "an activation has a launch of its own"),
        (lambda m, x: F.linear(x, m.a)[1:] + x[1:], None, "a bias or residual add has a launch of its own"),
        (lambda m, x: [F.linear(x, m.a) for _ in range(9)], None, "sibling projections have a launch each"),
    ],
)
def test_the_audit_sees_each_kind_of_leftover(function, disable, what):
    with rewritten_graphs() as graphs:
        observe(fxfuse.optimize(Block(function, a=(4, 4)), **STRICT, disable=disable), torch.randn(3, 4, 4))
    assert [each.what for each in leftovers(graphs[0].graph, {}, layers_only=False)] == [what]


@pytest.mark.sweep
def test_the_command_resumes_and_writes_the_page(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(architectures, "names", lambda: ["image/vit", "masked/xmod"])
    argv = ["--output", str(tmp_path), "--page", str(tmp_path / "models.md"), "--workers", "1"]
    assert (command.main(argv), command.main(argv)) == (0, 0)
    records = [json.loads(line) for line in (tmp_path / "results.jsonl").read_text().splitlines()]
    assert [record["details"]["status"] for record in records] == ["right", "unbuilt"]
    text = (tmp_path / "models.md").read_text()
    assert all(part in text for part in ("1 are fully fused (100%)", "- image: vit", "- masked: xmod"))


def test_the_page_gives_each_models_reason():
    verdicts = {
        "causal/a": trial.Verdict("right", ["`attn`: why | not"], trial.DENSE, 1),
        "causal/b": trial.Verdict("crashed", ["KeyError: 1"]),
        "causal/c": trial.Verdict("right", [], trial.DENSE, 1, stock_loop=""),
        "causal/d": trial.Verdict("right", [], trial.DENSE, 1, stock_loop="it has no cache"),
        "causal/e": trial.Verdict("right", [], trial.HYBRID, 1, scans=True, stock_loop="it has a state"),
    }
    text = page.render(verdicts, {"torch": "2", "transformers": "5"})
    assert r"| causal/a | `attn`: why \| not |" in text
    assert "| causal/b | KeyError: 1 |" in text
    assert all(part in text for part in ("Of the 2 causal", "(50%)", "- causal: c\n", "| causal/d | it has no cache |"))
    assert "0 are wrong and 1 crash" in text
