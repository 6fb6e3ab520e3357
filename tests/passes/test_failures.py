"""Which failures of a pass reach the caller."""

import pytest
import torch

import fxfuse
from fxfuse.passes import pipeline


def rewrite_failing_in(monkeypatch, name, error, **options):
    def broken(*args, **kwargs):
        raise error

    monkeypatch.setattr(pipeline, name, broken)
    fxfuse.rewrite(torch.fx.symbolic_trace(torch.nn.Linear(2, 2)), [torch.randn(2)], **options)


@pytest.mark.parametrize("name", ["canonicalise", "lower"], ids=["of the graph", "of one group"])
def test_any_failure_does_if_strict(monkeypatch, name):
    with pytest.raises(KeyError, match="planted"):
        rewrite_failing_in(monkeypatch, name, KeyError("planted"), strict=True)


def test_a_restart_of_dynamo_always_does(monkeypatch):
    with pytest.raises(torch._dynamo.exc.RestartAnalysis):
        rewrite_failing_in(monkeypatch, "canonicalise", torch._dynamo.exc.RestartAnalysis())
