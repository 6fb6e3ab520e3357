"""examples/demo.py on its tuned path, with a local model in place of distilgpt2."""

import re
from unittest import mock

import pytest
import tokenizers
import torch
import transformers

import fxfuse
from examples import demo
from testbed.models import randomise
from tests.gpu.support import REAL, setbacks, slow_when_simulated

pytestmark = pytest.mark.gpu


def save_model(folder):
    """With tied embeddings, random weights would only repeat the prompt's last token."""
    sizes = {"n_layer": 2} if REAL else {"n_layer": 1, "n_embd": 64, "n_head": 4}
    config = transformers.GPT2Config(
        **sizes, vocab_size=99, bos_token_id=0, eos_token_id=None, tie_word_embeddings=False
    )
    randomise(transformers.GPT2LMHeadModel(config), gain=1.0 if REAL else 5.0).save_pretrained(folder)
    words = ["<end>", *demo.PROMPT.split(), *(f"word{index}" for index in range(99))][:99]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(words)}, "<end>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(folder)


@slow_when_simulated
def test_the_demo_tunes_captures_replays_and_gives_the_untouched_tokens(
    monkeypatch, tmp_path, capsys, graphs, new_process
):
    count = demo.GPU_TOKENS if REAL else 3
    save_model(tmp_path)
    for name, value in {"MODEL": str(tmp_path), "GPU_TOKENS": count, "ROUNDS": 1}.items():
        monkeypatch.setattr(demo, name, value)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    inputs = tokenizer(demo.PROMPT, return_tensors="pt").to("cuda")
    (tokens,) = demo.load("cuda").generate(**inputs, max_new_tokens=count, do_sample=False, pad_token_id=0)
    assert len(torch.unique(tokens[-count:])) > 1

    with mock.patch.object(fxfuse, "optimize", wraps=fxfuse.optimize) as optimize:
        status = demo.main()
    text = capsys.readouterr().out
    assert status == 0, text
    assert tokenizer.decode(tokens) in text
    assert f"The {count} tokens are the same as eager's" in text
    assert re.findall(r"^  (before|after) +\d+\.\d$", text, re.MULTILINE) == ["before", "after"]

    (model,), options = optimize.call_args
    report = fxfuse.report(model)
    assert (options, setbacks(report), {choice.origin for choice in report.choices}) == ({}, [], {"measured"})
    assert model.generate.caches.idle is not None, "generate ran its stock loop"
    # The prompt, the step and, from the fifth token, the whole token each run once as they are.
    captured = 2 + (count >= 5)
    assert (graphs.captures, graphs.replays) == (captured, 5 * count - captured)  # the demo generates five times
