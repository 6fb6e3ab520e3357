from pathlib import Path

import pytest

from tests.cli.running import as_json, fxfuse, line_of

FILE = Path(__file__).with_name("near_misses.py")
MISSES = [
    ("ReturnsProbabilities", "declined", "attention", "the probabilities are also returned"),
    ("ReturnsScores", "declined", "attention", "the scores are also used elsewhere"),
    ("SoftmaxOverQueries", "missed", "attention", "the softmax runs over axis 2, not over the keys"),
    ("UnshiftedSoftmax", "missed", "attention", "the softmax does not subtract the maximum"),
    ("TotalDropout", "declined", "attention", "the rate of dropout"),
    ("WideHeads", "declined", "attention", "the head size is over"),
    ("DoubleLinear.inner", "declined", "projection", "not torch.float64"),
    ("NormOverTwoAxes", "declined", "norm", "it normalises over 2 axes"),
    ("NormOverTokens", "missed", "norm", "the statistic runs over axis 2, 3"),
    ("NormOfAnother", "missed", "norm", "the statistic of one tensor scales another"),
    ("WideNorm", "declined", "norm", "the row is wider than"),
]


@pytest.fixture(scope="module")
def remarks():
    return as_json("inspect", f"{FILE}:build")["remarks"]


@pytest.mark.oldest
@pytest.mark.parametrize(("module", "kind", "rule", "reason"), MISSES)
def test_a_near_miss_names_its_module_its_line_and_its_reason(remarks, module, kind, rule, reason):
    (remark,) = (remark for remark in remarks if remark["module"] == module)
    assert (remark["kind"], remark["rule"]) == (kind, rule)
    assert remark["source"] == line_of(FILE, f"# {module.partition('.')[0]}")
    assert reason in remark["reason"]


def test_the_guide_shows_the_miss_of_its_own_example(tmp_path, monkeypatch):
    guide = (FILE.parents[2] / "docs/guide/troubleshooting.md").read_text()
    monkeypatch.chdir(tmp_path)
    Path("model.py").write_text(guide.split("```python\n")[1].partition("```")[0])
    (miss,) = (part for part in fxfuse("inspect", "model.py:build").stdout.split("\n\n") if "model.py:12" in part)
    assert miss in guide
