import pytest

from benchmarks.quality import measure


@pytest.mark.sweep
def test_a_pretrained_model_keeps_its_predictions():
    divergence = {each.precision: each.divergence for each in measure()}
    assert 0 == divergence["fp32"] < divergence["int8"] < 0.02
    assert divergence["int8"] < divergence["fp8"] < 0.1
