"""Each example prints the same with fxfuse as without: on tiny models here, and on its own models in the sweep."""

import functools
import runpy
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
import transformers

import fxfuse
from fxfuse.runtime.schedules import launches
from testbed.models import build, randomise
from tests.support import STRICT

EXAMPLES = Path(__file__).parents[2] / "examples"
WORDS = "the best way to learn a language is compilers are capital of france lyon how bake bread dough train oven"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    def tokenizer(**settings):
        words = ["[PAD]", "[SEP]", "[CLS]", "[UNK]", "[MASK]", *WORDS.split(), *(f"w{i}" for i in range(99))][:99]
        return transformers.BertTokenizer(vocab={word: index for index, word in enumerate(words)}, **settings)

    letters = [letter + end for letter in "abcdefghijklmnopqrstuvwxyz" for end in ("", "</w>")]
    vocabulary = {token: index for index, token in enumerate(["<|startoftext|>", "<|endoftext|>", *letters])}
    pictures = transformers.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=16)
    bert = build("bert", layers=1).config
    bert.num_labels = 1
    contents = {
        "llama": (build("llama", layers=1), tokenizer(model_input_names=["input_ids", "attention_mask"])),
        "bert": (randomise(transformers.BertForSequenceClassification(bert), gain=5.0), tokenizer()),
        "clip": (
            build("clip", layers=1),
            transformers.CLIPProcessor(pictures, transformers.CLIPTokenizer(vocab=vocabulary, merges=[])),
        ),
    }
    root = tmp_path_factory.mktemp("models")
    for name, parts in contents.items():
        for part in parts:
            part.save_pretrained(root / name)
    return root


@pytest.mark.parametrize(
    ("example", "models", "expected"),
    [
        ("generate_text", ["llama"], "Compilers are"),
        ("embeddings", ["bert", "bert"], "Bread needs a hot oven."),
        ("clip_labels", ["clip"], "blue  is most like"),
        ("lora", ["llama"], "Merged:"),
        pytest.param("generate_text", [], "The best way to learn a language is to", marks=pytest.mark.sweep),
        pytest.param("embeddings", [], "Bread needs a hot oven.", marks=pytest.mark.sweep),
        pytest.param("lora", [], "Merged:           ' Lyon'", marks=pytest.mark.sweep),
    ],
    ids=lambda value: value if isinstance(value, str) and " " not in value else "" if value else "pretrained",
)
def test_an_example_prints_the_same_on_generated_kernels(folders, monkeypatch, capsys, example, models, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(sys, "argv", [example, *(str(folders / name) for name in models)])
    printed = []
    for optimize in (lambda model: model, functools.partial(fxfuse.optimize, **STRICT)):
        monkeypatch.setattr(fxfuse, "optimize", optimize)
        torch.manual_seed(0)
        with launches() as launched:
            runpy.run_path(str(EXAMPLES / f"{example}.py"), run_name="__main__")
        printed.append(capsys.readouterr().out)
    assert printed[0] == printed[1]
    assert expected in printed[1]
    assert {"matmul", "attention"} <= {launch.spec.skeleton for launch in launched}


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("model", "kernels"), [("llama", "triton"), (None, "torch")], ids=["generated kernels", "pretrained"]
)
def test_fine_tuning_follows_the_untouched_losses_with_every_layer_fused(folders, monkeypatch, model, kernels):
    """The interpreter would take hours for the pretrained model, so its fused ops run as their references."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(sys, "argv", ["fine_tune", *([str(folders / model)] if model else [])])
    with monkeypatch.context() as patch:
        patch.setattr(fxfuse, "optimize", lambda model, **_: model)
        patch.setattr(fxfuse, "report", lambda model: "")
        untouched = runpy.run_path(str(EXAMPLES / "fine_tune.py"))["losses"]
    monkeypatch.setattr(fxfuse, "optimize", functools.partial(fxfuse.optimize, **STRICT | {"kernels": kernels}))
    with launches() as launched:
        ran = runpy.run_path(str(EXAMPLES / "fine_tune.py"))

    assert len(untouched) == 20
    assert sum(untouched[-2:]) < (0.95 if model else 0.5) * sum(untouched[:2])  # each is a pass over the documents
    assert ran["losses"] == pytest.approx(untouched, rel=1e-3)
    (positions,) = next(iter(ran["trainer"].get_train_dataloader()))["position_ids"]
    assert positions.tolist().count(0) == 4

    remarks, layers = fxfuse.report(ran["model"]).remarks, ran["base"].config.num_hidden_layers
    assert [remark for remark in remarks if remark.kind != "fused"] == []
    modules = Counter(rule for rule, _ in {(remark.rule, remark.module) for remark in remarks})
    assert (modules["attention"], modules["norm"], modules["loss"]) == (layers, 2 * layers + 1, 1)
    assert all(remark.reason.endswith("no logits are kept") for remark in remarks if remark.rule == "loss")
    assert len({remark.module for remark in remarks if "+ adapter" in remark.reason}) == 7 * layers
    # For each step and group of linears: the downs, again for the checkpoint, and two launches for their gradients.
    assert sum(each.spec.skeleton == "low_rank" for each in launched) == 20 * 4 * 4 * layers * (kernels == "triton")
