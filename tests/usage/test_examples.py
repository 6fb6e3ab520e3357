"""Each example prints the same with fxfuse as without: on tiny models here, and on its own models in the sweep."""

import functools
import runpy
import sys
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
