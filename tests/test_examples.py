import re
import runpy
from collections import Counter
from pathlib import Path

import pytest
import torch
import transformers

from fxfuse.runtime.schedules import launches
from tests.support import swept

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(name, capsys):
    """What the example prints, and the generated kernels that it launches."""
    with launches() as seen:
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    return capsys.readouterr().out, Counter(launch.spec.skeleton for launch in seen)


def differences(text):
    return [float(number) for number in re.findall(r"from eager:? (\S+)", text)]


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    """On a GPU the tuner's launches would be counted too."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def test_every_example_has_a_test():
    elsewhere = {"warm_up", "generate_text", "embeddings", "clip_labels", "lora", "fine_tune", "tensor_parallel"}
    assert {path.stem for path in EXAMPLES.glob("*.py")} == {"demo", "compile_backend", "own_block"} | elsewhere


@pytest.mark.parametrize("count", [2, swept(8)])
def test_the_demo_generates_the_untouched_tokens_on_generated_kernels(capsys, count):
    demo = runpy.run_path(str(EXAMPLES / "demo.py"))
    demo["main"].__wrapped__.__globals__["TOKENS"] = count
    tokenizer = transformers.AutoTokenizer.from_pretrained(demo["MODEL"])
    inputs = tokenizer(demo["PROMPT"], return_tensors="pt")
    (tokens,) = demo["load"]("cpu").generate(**inputs, min_new_tokens=count, max_new_tokens=count, do_sample=False)

    with launches() as seen:
        status = demo["main"]()
    text, ran = capsys.readouterr().out, Counter(launch.spec.skeleton for launch in seen)

    assert status == 0, text
    assert tokenizer.decode(tokens) in text
    assert f"The {count} tokens are the same as eager's" in text
    assert float(re.search(r"against eager: (\S+)", text)[1]) <= 1e-4
    assert re.search(r"fused +attention +transformer\.h\.\*\.attn +6", text)
    layers = 6
    # The first norm also stores the sum of the embeddings. The prompt's last is cut to one token before the head.
    assert ran == {"row": count + 1, "matmul": count * (4 * layers + 1), "attention": count * layers}


def test_the_backend_example_runs_two_sizes_on_generated_kernels(capsys):
    text, ran = run("compile_backend", capsys)
    assert len(differences(text)) == 2
    assert max(differences(text)) < 1e-4
    assert ran == {"row": 2 * 3, "matmul": 2 * 5, "attention": 2}


def test_the_hand_written_block_becomes_seven_launches(capsys):
    text, ran = run("own_block", capsys)
    assert {"norm", "projection", "attention", "mlp"} <= set(re.findall(r"^fused +(\w+)", text, re.MULTILINE))
    assert Counter(re.findall(r"fxfuse\.(row|matmul|attention)_", text)) == {"matmul": 4, "attention": 1}
    assert ran == {"row": 2, "matmul": 4, "attention": 1}
    (difference,) = differences(text)
    assert difference < 1e-4
