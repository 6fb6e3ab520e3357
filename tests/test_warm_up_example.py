import re
import runpy
from pathlib import Path

import pytest
import torch

import fxfuse
from fxfuse.runtime.schedules import launches


@pytest.mark.sweep
def test_after_the_warm_up_no_size_meets_a_new_bucket_or_graph(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "warm_up.py"), run_name="__main__")
    text = capsys.readouterr().out
    assert "Serving added 0 buckets and 0 graphs." in text
    assert set(re.findall(r"^(\w+)_\w+ .* default$", text, re.MULTILINE)) >= {"matmul", "attention"}
    with launches() as seen:
        for batch, length in [(1, 6), (1, 7), (2, 6), (2, 7)]:  # all that the warm-up leaves out
            example["serve"](batch, length)
    assert seen
    assert fxfuse.report(example["model"]) == example["warm"]
