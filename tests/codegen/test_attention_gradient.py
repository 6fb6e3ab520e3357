"""The backward kernel of an attention on the GPU's tiles: its gradients, and which tiles it visits."""

import math
from dataclasses import replace
from unittest import mock

import pytest
import torch

from fxfuse.codegen.attention import expected
from fxfuse.codegen.attention.spec import AttentionGradSpec
from fxfuse.codegen.kernel import bind, fused, kernel_for, reference
from fxfuse.codegen.row.spec import Operand
from fxfuse.codegen.tiles import Tile
from fxfuse.runtime.spans import spans
from tests.codegen import specs
from tests.codegen.test_skeletons import BF16, EVERY_TILE, F32, check, factors
from tests.support import swept
from tests.watched import Watched, times_touched

pytestmark = pytest.mark.oldest

LOWEST = torch.finfo(F32).min
# Each takes the indices of the heads, the queries and the keys.
MASKS = {
    "window": lambda h, q, k: (k <= q) & (k > q - 50),
    "documents": lambda h, q, k: (k <= q) & (k // 60 == q // 60),
    "the last queries see nothing": lambda h, q, k: (k // 40 == q // 40) & (q < 100),
    "the first queries see nothing": lambda h, q, k: (k <= q) & (k >= 20),
    "one query amid solid ones has a hole": lambda h, q, k: (q != 56) | (k % 16 != 5),
    "one head amid solid ones has a window": lambda h, q, k: (h != 1) | (k > q - 9),
}


def backward_call(spec, tensors):
    spec = replace(spec, statistics="log-sum-exp" if spec.zero_if_all_masked else "peak")
    out, statistics = reference(spec, tensors, exact=True)
    d_out = torch.randn_like(out).to(spec.dtype)
    return AttentionGradSpec(spec), [*tensors, out, statistics, d_out, (out.float() * d_out).sum(-1, keepdim=True)]


def masked(name, fill, dtype, queries, keys, heads):
    seen = MASKS[name](torch.arange(heads)[:, None, None], torch.arange(queries)[:, None], torch.arange(keys))
    seen = seen[(None,) * (4 - seen.dim())]
    spec = specs.attention_with_spans(dtype, Operand(torch.bool), fill, zero_if_all_masked=fill == -math.inf)
    return spec, seen, spans(seen, [], [], [], keys, fill != -math.inf, seen.device)


@pytest.mark.sweep
@pytest.mark.parametrize("fill", [-math.inf, LOWEST])
@pytest.mark.parametrize("name", MASKS)
def test_a_mask_with_grouped_heads_and_a_batch(name, fill):
    spec, *mask = masked(name, fill, F32, 115, 101, heads=6)
    check(*backward_call(spec, [*factors(F32, 115, 101, batch=2, heads=6, key_heads=2), *mask]))


@pytest.mark.sweep
@pytest.mark.parametrize(("queries", "keys"), [(200, 200), (270, 150), (70, 210)])
@pytest.mark.parametrize("causal", [False, True])
def test_every_tile(queries, keys, causal):
    spec = specs.attention(BF16, causal=causal, zero_if_all_masked=True)
    check(*backward_call(spec, factors(BF16, queries, keys, heads=3, value=10)), EVERY_TILE)


@pytest.mark.sweep
def test_spans_that_take_several_steps_to_search():
    spec, *mask = masked("one head amid solid ones has a window", -math.inf, F32, 1100, 70, heads=2)
    check(*backward_call(spec, [*factors(F32, 1100, 70, heads=2), *mask]), [Tile(32, 64)])


@pytest.mark.parametrize(
    ("name", "fill"),
    [swept("window", -math.inf), swept("documents", -math.inf), ("the last queries see nothing", LOWEST)],
)
def test_only_tiles_with_a_visible_key_are_visited_and_solid_ones_read_no_mask(name, fill):
    length, size, device = 115, 16, Watched()
    spec, seen, summary = masked(name, fill, F32, length, length, heads=1)
    spec, tensors = backward_call(spec, [*factors(F32, length, length, head=4), seen, summary])
    for got, want in zip(
        fused(Tile(size, size)).run(device, bind(spec, tensors)), reference(spec, tensors), strict=True
    ):
        torch.testing.assert_close(got, want)
    q, k, _, mask = (times_touched(tensor, device.launched[0][2])[0, 0] for tensor in tensors[:4])

    weighed = seen[0, 0] | (~seen[0, 0].any(-1, keepdim=True) & (fill == LOWEST))
    tiles = torch.tensor([[bool(each.any()) for each in row.split(size, 1)] for row in weighed.split(size)])
    assert tiles.float().mean() < 0.6
    # The program that owns a query or a key reads it once, and so does each program that visits its tile.
    assert torch.equal(q[::size, 0], 1 + tiles.sum(1))
    assert torch.equal(k[::size, 0], 1 + tiles.sum(0))
    whole = seen[0, 0].unfold(0, size, size).unfold(1, size, size).all((2, 3))
    assert whole.any()
    assert torch.equal(mask[::size, ::size][:-1, :-1] > 0, tiles[:-1, :-1] & ~whole)


@pytest.mark.parametrize("kind", ["causal", "spans", "a learnt bias"])
def test_the_tuners_reference_gives_the_same_in_pieces(monkeypatch, kind):
    tensors = factors(F32, 23, 23, batch=2, heads=4, key_heads=2)
    if kind == "spans":
        spec, *others = masked("the first queries see nothing", LOWEST, F32, 23, 23, heads=4)
    else:
        others = [torch.randn(1, 4, 23, 23)] * (kind != "causal")
        spec = specs.attention(F32, Operand(F32) if others else None, causal=True, heads_inner=True)
    backward, saved = backward_call(spec, [*tensors, *others])
    monkeypatch.setattr(expected, "MAX_SCORES", 4 * 5 * 23)
    for each, given in ((backward.forward, saved[:-4]), (replace(backward, wanted=(1,) * ("bias" in kind)), saved)):
        with mock.patch.object(expected, "reference", wraps=reference) as pieces:
            torch.testing.assert_close(kernel_for(each).expected(given), reference(each, given, exact=True))
        assert [call.args[1][0].shape[:3] for call in pieces.call_args_list] == [(1, 4, n) for n in (5, 5, 5, 5, 3)] * 2
