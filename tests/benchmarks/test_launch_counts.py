from collections import Counter
from pathlib import Path

import pytest
import torch

import fxfuse
from benchmarks import models
from fxfuse.runtime.schedules import launches

PAGE = Path(__file__).parents[2] / "docs/performance.md"
TITLES = {"gpt2": "GPT-2", "gptj": "GPT-J", "clip": "CLIP, each tower", "bert": "BERT", "llama": "Llama"}


def launched(name, layers):
    model = fxfuse.optimize(models.build(name, layers=layers), kernels="triton", compiler="eager", strict=True)
    with torch.no_grad(), launches() as seen:
        model(**models.padded_batch(model, 2, 5))
    return Counter(launch.spec.skeleton for launch in seen)


@pytest.mark.parametrize("name", models.NAMES)
def test_the_documented_launches_of_a_layer_are_those_that_run(name):
    added, towers = launched(name, 2) - launched(name, 1), 2 if name == "clip" else 1
    counts = [added["row"], added["matmul"], added["attention"], added.total()]
    assert f"| {TITLES[name]} | {' | '.join(f'{count / towers:g}' for count in counts)} |" in PAGE.read_text()
