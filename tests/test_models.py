"""The five reference models, tiny, on generated kernels."""

from collections import Counter

import pytest
import torch
import transformers

import fxfuse
from fxfuse.runtime.schedules import launches
from testbed.models import NAMES, build, padded_batch
from tests.support import STRICT, assert_same, check, observe, swept

# Launches in two layers and around them. CLIP has two towers, and its logits are two L2 norms and a product. Its image
# tower has 15 rows here, few enough for a norm to be the prologue of a matmul.
KERNELS = {
    "gpt2": {"row": 5, "matmul": 9, "attention": 2},
    "gptj": {"row": 3, "matmul": 5, "attention": 2, "heads": 2},
    "clip": {"row": 8, "matmul": 18, "attention": 4},
    "bert": {"row": 6, "matmul": 10, "attention": 2},
    "llama": {"row": 5, "matmul": 9, "attention": 2, "heads": 2},
}
# Outside the layers: CLIP's text-by-image logits.
OUTSIDE = {"clip": {"matmul": 1}}
# Every run has each model's best attention in fp32, and its eager one in one of the half precisions.
HALVES = {"gpt2": "float16", "gptj": "bfloat16", "clip": "float16", "bert": "bfloat16", "llama": "bfloat16"}
OLDEST = {("gpt2", "float32"), ("gptj", "bfloat16")}  # the other three meet the oldest stack in other tests


def cases():
    for name in NAMES:
        attentions = ("eager", "sdpa")[: 1 + type(build(name, layers=1))._supports_sdpa]
        for attention in attentions:
            for dtype in ("float32", "float16", "bfloat16"):
                is_usual = (attention, dtype) in ((attentions[-1], "float32"), ("eager", HALVES[name]))
                marks = [pytest.mark.oldest] * ((name, dtype) in OLDEST) if is_usual else [pytest.mark.sweep]
                yield pytest.param(name, attention, dtype, marks=marks)


@pytest.mark.parametrize(("name", "attention", "dtype"), list(cases()))
def test_no_linear_norm_or_attention_is_left_to_torch(name, attention, dtype):
    model = build(name, attention=attention).to(getattr(torch, dtype))
    ran = check(model, **padded_batch(model))
    assert ran.kernels == KERNELS[name]
    assert ran.heavy == OUTSIDE.get(name, {})
    assert {remark.kind for remark in ran.remarks} == {"fused"}
    assert not {"gelu", "silu", "tanh", "sigmoid"} & set(ran.torch_ops)


@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_without_a_gpu_the_rewritten_graph_runs_on_torch(kernels):
    model = build("llama")
    ran = check(model, options={"kernels": kernels}, **padded_batch(model))
    assert not ran.kernels
    assert {remark.rule for remark in ran.remarks if remark.kind == "fused"} == {
        "norm",
        "projection",
        "rotary",
        "attention",
        "mlp",
    }


@pytest.mark.parametrize(
    ("name", "attention", "cache"),
    [
        ("gpt2", "sdpa", "dynamic"),
        swept("gptj", "eager", "dynamic"),
        pytest.param("llama", "sdpa", "static", marks=pytest.mark.oldest),
        swept("gpt2", "sdpa", "static"),
        swept("gptj", "eager", "static"),
        swept("llama", "sdpa", "dynamic"),
    ],
)
def test_generation_with_a_cache(name, attention, cache):
    model = build(name, attention=attention)
    settings = {"max_new_tokens": 4, "min_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    settings |= {"cache_implementation": cache, **padded_batch(model)}
    expected = model.generate(**settings)
    ran = observe(fxfuse.optimize(model, **STRICT).generate, **settings)
    assert torch.equal(ran.output.sequences, expected.sequences)
    assert_same(ran.output.logits, expected.logits)
    expected = Counter({skeleton: 4 * count for skeleton, count in KERNELS[name].items()})
    # In a decode step each norm is a prologue, but for GPT-2's first, which also stores the sum of the embeddings.
    expected["row"] = KERNELS[name]["row"] + 3 * (name == "gpt2")
    if cache == "static":  # where a decode step's attention also rotates and stores its keys
        expected["heads"] = 0
    assert ran.kernels == +expected


def test_returned_attention_weights_are_the_same():
    model = build("llama", attention="eager")
    ran = check(model, output_attentions=True, output_hidden_states=True, **padded_batch(model))
    assert len(ran.output.attentions) == 2
    assert ran.kernels == {"row": 5, "matmul": 9}
    assert "must be stored" in ran.reasons("declined")


@pytest.mark.sweep  # every run has the demo's test, which does this for distilgpt2
@pytest.mark.parametrize(
    ("name", "layers"), [("distilbert/distilgpt2", 6), ("HuggingFaceTB/SmolLM2-135M-Instruct", 30)]
)
def test_a_pretrained_model_generates_the_same_tokens(name, layers):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompt = transformers.AutoTokenizer.from_pretrained(name)("The capital of France is", return_tensors="pt")
    settings = {"max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False, **prompt}
    expected = model.generate(**settings)
    with launches() as launched:
        tokens = fxfuse.optimize(model, **STRICT).generate(**settings)
    assert torch.equal(tokens, expected)
    ran = Counter(launch.spec.skeleton for launch in launched)
    assert (ran["matmul"], ran["attention"]) == (8 * (4 * layers + 1), 8 * layers)


@pytest.mark.sweep
def test_pretrained_bert_fills_a_mask_the_same_way():
    name = "google-bert/bert-base-uncased"
    model, tokenizer = (
        transformers.BertForMaskedLM.from_pretrained(name),
        transformers.AutoTokenizer.from_pretrained(name),
    )
    inputs = tokenizer("The capital of France is [MASK].", return_tensors="pt")
    with torch.no_grad(), launches() as launched:
        expected = model(**inputs)
        actual = fxfuse.optimize(model, **STRICT)(**inputs)
    assert_same(actual, expected)
    assert tokenizer.decode(actual.logits[inputs.input_ids == tokenizer.mask_token_id].argmax(-1)) == "paris"
    assert len(launched) == 7 * 12 + 2
