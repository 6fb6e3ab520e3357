"""The README's first example runs as it is printed, and its figures are those of the docs."""

import functools
import re
from pathlib import Path

import pytest
import torch
import transformers

import fxfuse
from tests.support import assert_same, swept

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("shortened", [pytest.param(True, id="shortened"), swept(False, id="as printed")])
def test_the_first_example_fuses_the_model(shortened, monkeypatch, capsys):
    """Inductor and the trace of six layers take over a minute, so only the sweep runs those."""
    auto = transformers.AutoModelForCausalLM
    if shortened:
        monkeypatch.setattr(fxfuse, "optimize", functools.partial(fxfuse.optimize, compiler="eager"))
        monkeypatch.setattr(auto, "from_pretrained", functools.partial(auto.from_pretrained, n_layer=1))
    example = {}
    exec(README.split("```python\n")[1].partition("```")[0], example)

    fused = set(re.findall(r"^fused +(\w+)", capsys.readouterr().out, re.MULTILINE))
    assert fused >= {"norm", "projection", "attention", "mlp"}
    untouched = auto.from_pretrained(example["name"]).to(example["device"])
    with torch.no_grad():
        assert_same(example["logits"], untouched(**example["inputs"]).logits)


def test_the_launch_counts_are_those_of_the_table():
    page = (ROOT / "docs/internals/benchmarks.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| ([^|]+) \| (\w+) \| \*\*([\d.]+)\*\*[^|]+\| \*\*([\d.]+)\*\*", page, re.MULTILINE)
    decoders = {model for model, phase, *_ in rows if phase == "decode"}

    def span(phase, column):
        counts = [float(row[column]) for row in rows if row[0] in decoders and row[1] == phase]
        return f"{min(counts):g} to {max(counts):g}"

    assert (
        f"takes {span('decode', 2)} launches in a decode step, and {span('prefill', 2)} in prefill. "
        f"Stock Inductor takes {span('decode', 3)} and {span('prefill', 3)}."
    ) in " ".join(README.split())
