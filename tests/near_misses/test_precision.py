"""Linears whose weights look as if they could be stored in lower precision."""

import pytest
import torch
from torch.nn.functional import linear

from fxfuse.ir.recipe import FP8Recipe
from fxfuse.weights.quantised import Quantised, quantise
from tests.near_misses.tables import fused

WIDTH = 16


def middle_linear(weight_of, **options):
    """What the remarks say of the one of three linears that is neither the first nor the last."""

    def function(first, middle, last, x, other):
        return linear(linear(linear(x, first), weight_of(middle, other)), last)

    tensors = [torch.randn(WIDTH, WIDTH) for _ in range(5)]
    _, remarks = fused(function, tensors[:3], tensors[3:], **options)
    return {remark.reason for remark in remarks if "first" not in remark.reason and "last" not in remark.reason}


def test_control():
    assert middle_linear(lambda weight, _: weight, precision="int8") == {"linear", "linear, in int8"}


@pytest.mark.parametrize("weight_of", [lambda weight, _: weight * 2, lambda _, other: other], ids=["computed", "input"])
def test_a_weight_that_is_no_parameter_keeps_its_precision(weight_of):
    kept = "it keeps its precision: its weight is computed or written in the call"
    assert middle_linear(weight_of, precision="int8") == {"linear", kept}


def test_a_graph_with_no_parameter():
    _, remarks = fused(lambda x: linear(x, x), [], [torch.randn(WIDTH, WIDTH)], precision="int8")
    assert [remark.kind for remark in remarks] == ["fused", "declined"]


@pytest.mark.parametrize("precision", [None, FP8Recipe()], ids=["none", "a recipe, at inference"])
def test_no_precision_is_lowered_unasked(precision):
    assert middle_linear(lambda weight, _: weight, precision=precision) == {"linear"}


def test_a_freed_weight_that_is_read_along_its_own_axis():
    weight, x = torch.randn(WIDTH, WIDTH), torch.randn(WIDTH, WIDTH)
    freed = Quantised(*quantise(weight, torch.int8, 0), 0, weight.dtype)
    _, remarks = fused(lambda weight, x: linear(x, weight), [weight], [x], given=[freed, x], precision="int8")
    assert [remark.reason for remark in remarks] == ["linear, in int8"]


def test_a_freed_weight_that_is_read_along_its_other_axis():
    weight, x = torch.randn(WIDTH, WIDTH), torch.randn(WIDTH, WIDTH)
    freed = Quantised(*quantise(weight, torch.int8, 0), 0, weight.dtype)
    _, remarks = fused(lambda weight, x: x @ weight, [weight], [x], given=[freed, x], precision="int8")
    assert [remark.reason for remark in remarks if remark.kind == "declined"] == [
        "it keeps its precision: its weight was quantised along the other axis"
    ]
