"""Pipelines and sentence-transformers, with pretrained weights."""

import numpy as np
import pytest
import sentence_transformers
import torch
import transformers
from PIL import Image

import fxfuse
from fxfuse.runtime.schedules import launches
from tests.support import STRICT

pytestmark = pytest.mark.sweep

SENTENCES = ["A wonderful film.", "The plot was dull and the acting was worse."]


def picture():
    return Image.fromarray(np.random.default_rng(0).integers(0, 255, (12, 12, 3), dtype=np.uint8)).resize((224, 224))


def chirp():
    return np.sin(np.linspace(0, 60, 16_000, dtype=np.float32) ** 2)


def check(model, use):
    """Returns what is the same before and after `optimize`."""
    expected = use()
    fxfuse.optimize(model, **STRICT)
    with launches() as launched:
        actual = use()
    leaves, expected_leaves = (torch.utils._pytree.tree_leaves(each) for each in (actual, expected))
    assert leaves == [each if isinstance(each, str) else pytest.approx(each, 1e-4, 1e-5) for each in expected_leaves]
    assert {"matmul", "attention"} <= {launch.spec.skeleton for launch in launched}
    return actual


@pytest.mark.parametrize(
    ("task", "name", "use", "expected"),
    [
        (
            "text-generation",
            "distilbert/distilgpt2",
            lambda pipe: pipe("One, two, three,", max_new_tokens=2, do_sample=False),
            "four",
        ),
        (
            "fill-mask",
            "distilbert/distilbert-base-uncased",
            lambda pipe: pipe("Paris is the [MASK] of France."),
            "capital",
        ),
        (
            "text-classification",
            "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
            lambda pipe: pipe(SENTENCES, batch_size=2),
            "NEGATIVE",
        ),
        ("image-classification", "google/vit-base-patch16-224", lambda pipe: pipe(picture()), "label"),
        (
            "automatic-speech-recognition",
            "openai/whisper-tiny",
            lambda pipe: pipe(chirp(), generate_kwargs={"max_new_tokens": 3, "num_beams": 1}),
            "text",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) and "/" in value else "",
)
def test_a_pipeline(task, name, use, expected):
    pipe = transformers.pipeline(task, name, device="cpu")
    assert expected in str(check(pipe.model, lambda: use(pipe)))
    if pipe.model.config.is_encoder_decoder:
        assert any("encoder.layers" in remark.module for remark in fxfuse.report(pipe.model).remarks)


@pytest.mark.parametrize("part", [lambda model: model, lambda model: model[0].auto_model], ids=["whole", "inner"])
def test_sentence_embeddings(part):
    model = sentence_transformers.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    assert check(part(model), lambda: model.encode(SENTENCES)).shape == (2, 384)


def test_a_cross_encoder():
    model = sentence_transformers.CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2", device="cpu")
    pairs = [("Was the film good?", SENTENCES[0]), ("When does the train leave?", SENTENCES[1])]
    first, second = check(model, lambda: model.predict(pairs))
    assert first > second
