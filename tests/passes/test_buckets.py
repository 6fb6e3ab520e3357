"""Where a graph may be cut for DDP. Each weight fills a bucket, so a chain of three linears has three pieces."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.functional import linear

from fxfuse.passes.buckets import cut_into_buckets
from tests.support import assert_same


def chain(a, b, c, x, early=lambda a, first: first, late=lambda kept: kept):
    """`early` makes a value after the first linear, which `late` reads after the last."""
    first = linear(x, a).sin()
    kept = early(a, first)
    return linear(linear(first, b), c) + late(kept).sum()


@pytest.mark.parametrize(
    ("steps", "pieces"),
    [
        pytest.param({}, 3, id="control"),
        pytest.param({"early": lambda a, first: first + 1, "late": torch.relu_}, 2, id="a tensor that is written"),
        pytest.param({"early": lambda a, first: a.permute(1, 0)}, 2, id="a view of a parameter"),
        pytest.param({"early": lambda a, first: first[first > 0]}, 2, id="a size that depends on values"),
    ],
)
def test_no_cut_is_crossed_by_a_value_that_a_piece_cannot_return(steps, pieces):
    inputs = [*(torch.nn.Parameter(torch.randn(4, 4)) for _ in range(3)), torch.randn(4, 4)]
    gm = make_fx(lambda *given: chain(*given, **steps), pre_dispatch=True, tracing_mode="fake")(*inputs)
    for place, node in enumerate(gm.graph.find_nodes(op="placeholder")):
        node.meta["is_parameter"], node._dynamo_source = place < 3, None
    gm._param_name_to_source = {}  # which Dynamo's graphs have
    cut, count = cut_into_buckets(gm, inputs, inputs[0].nbytes, inputs[0].nbytes)
    assert count == pieces
    assert_same(cut(*inputs), chain(*inputs, **steps))
