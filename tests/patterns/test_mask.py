"""Masks as predicates and summaries: the same numbers, and no read of a hidden tile."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import fxfuse
from tests.support import STRICT, Block, assert_same, check, observe
from tests.watched import times_touched

LOWEST = torch.finfo(torch.float32).min
LENGTH = 100


def factors(queries=LENGTH, keys=LENGTH):
    return [torch.randn(2, 1, length, 16) for length in (queries, keys, keys)]


def written_out(mask_scores):
    return lambda q, k, v, mask: mask_scores(q @ k.mT * 0.25, mask).softmax(-1) @ v


# Each takes a boolean mask that is true where a key is seen.
APPLIED = {
    "sdpa": F.scaled_dot_product_attention,
    "sdpa, added": lambda q, k, v, seen: F.scaled_dot_product_attention(q, k, v, torch.where(seen, 0.0, -math.inf)),
    "filled": written_out(lambda scores, seen: scores.masked_fill(~seen, -math.inf)),
    "selected": written_out(lambda scores, seen: torch.where(seen, scores, LOWEST)),
    "added": written_out(lambda scores, seen: scores + torch.zeros(seen.shape).masked_fill(~seen, LOWEST)),
}
# Each takes the indices of queries and keys, and which keys are not padding.
BUILT = {
    "causal": lambda q, k, real: k <= q,
    "causal, negated": lambda q, k, real: ~(q < k),
    "tril": lambda q, k, real: torch.ones(len(q), len(k), dtype=torch.bool).tril(),
    "triu": lambda q, k, real: torch.ones(len(q), len(k), dtype=torch.bool).triu(1).logical_not(),
    "strictly causal": lambda q, k, real: k < q,
    "one ahead": lambda q, k, real: k <= q + 1,
    "anticausal": lambda q, k, real: k >= q,
    "window": lambda q, k, real: (k <= q) & (k > q - 20),
    "window, by distance": lambda q, k, real: ~((q - k < 0) | (q - k >= 20)),
    "causal and padded": lambda q, k, real: (k <= q) & real,
    "padded": lambda q, k, real: real,
    "prefix": lambda q, k, real: (k <= q) | (k < 40),
    "half speed": lambda q, k, real: k + k <= q,
    "segments": lambda q, k, real: (k <= q) & (k // 30 == q // 30),
    "every third": lambda q, k, real: (k <= q) & (k % 3 == 0),
}


def padding(keys=LENGTH):
    return (torch.arange(keys) >= torch.tensor([[0], [keys // 2]]))[:, None, None]


def masked(applied, built):
    def forward(self, q, k, v, real):
        return APPLIED[applied](
            q, k, v, BUILT[built](torch.arange(q.shape[2])[:, None], torch.arange(k.shape[2]), real)
        )

    return Block(forward)


def visits(seen, tile):
    """How many tiles of queries have each key between the first and the last that one of them sees."""
    blocks = torch.stack([block.any(-2) for block in seen.split(tile.m, -2)])
    return ((blocks.cumsum(-1) > 0) & (blocks.flip(-1).cumsum(-1).flip(-1) > 0)).sum(0)


@pytest.mark.parametrize(
    ("applied", "built"),
    [*(("sdpa", built) for built in BUILT), *((name, "window") for name in APPLIED if name != "sdpa")],
)
def test_keys_outside_a_tiles_span_are_not_read(watched, applied, built):
    assert check(masked(applied, built), *factors(), padding()).kernels == {"attention": 1}
    call, tile, touched = watched.last("attention")
    seen = BUILT[built](torch.arange(LENGTH)[:, None], torch.arange(LENGTH), padding()).expand(2, 1, LENGTH, LENGTH)
    expected = visits(seen, tile)
    assert expected.float().mean() < 0.8 * -(-LENGTH // tile.m)
    for tensor in call.tensors[1:3]:
        # A term of the mask that is no bound has its own span, which the bounds then cut.
        slack = 2 * (built == "every third")
        assert (times_touched(tensor, touched)[..., 0] - expected).abs().sum() <= slack * expected.max() * 2


@pytest.mark.parametrize(
    ("built", "trait"), [("tril", "causal"), ("window", "mask as a predicate"), ("causal and padded", "predicate")]
)
def test_a_recovered_mask_is_never_as_large_as_the_scores(watched, built, trait):
    ran = check(masked("added", built), *factors(), padding())
    assert trait in ran.reasons("fused")
    assert all(tensor.shape[-2:] != (LENGTH, LENGTH) for tensor in watched.last("attention")[0].tensors)
    assert not {"le", "tril", "masked_fill"} & set(ran.work)


@pytest.mark.parametrize("applied", APPLIED)
def test_rows_that_are_all_masked_give_what_they_gave(watched, applied):
    assert check(masked(applied, "causal and padded"), *factors(70, 90), padding(90)).kernels == {"attention": 1}


def test_an_input_mask_is_summarised_once_for_all_layers():
    def forward(self, q, k, v, mask):
        for _ in range(3):
            q = F.scaled_dot_product_attention(q, k, v, mask)
        return q

    ran = check(Block(forward), *factors(), padding())
    assert ran.kernels == {"attention": 3}
    assert ran.summaries == 1


@pytest.mark.parametrize(
    "scores",
    [
        lambda scores, seen: scores.masked_fill(~seen, -30.0),
        lambda scores, seen: scores.masked_fill(~seen, -math.inf).clamp(min=-3.0),
        lambda scores, seen: torch.tanh(scores + torch.where(seen, 0.0, LOWEST)),
        lambda scores, seen: scores - torch.where(seen, 0.0, -3.0),
        lambda scores, seen: scores.masked_fill(seen, -math.inf).masked_fill(~seen, LOWEST),
        lambda scores, seen: scores + torch.where(seen, LOWEST, 0.0) + torch.where(seen, 0.0, LOWEST),
    ],
    ids=["a mild fill", "a clamp after", "a cap after", "subtracted", "the rest is hidden too", "two finite masks"],
)
def test_a_hidden_key_that_still_counts_is_read(watched, scores):
    assert check(Block(lambda self, *args: written_out(scores)(*args)), *factors(), padding()).kernels["attention"]
    call, _, touched = watched.last("attention")
    assert times_touched(call.tensors[2], touched).all()


def test_a_mask_that_is_written_between_two_layers_is_read_twice():
    def forward(self, q, k, v, mask):
        q = F.scaled_dot_product_attention(q, k, v, mask)
        return F.scaled_dot_product_attention(q, k, v, mask.logical_not_())

    assert check(Block(forward), *factors(), padding()).kernels == {"attention": 2}


@pytest.mark.parametrize("kind", ["boolean", "added", pytest.param("added in sdpa", marks=pytest.mark.sweep)])
def test_any_input_mask(watched, kind):
    attend = written_out(torch.add) if kind == "added" else F.scaled_dot_product_attention
    model = fxfuse.optimize(Block(lambda self, *args: attend(*args)), **STRICT)
    spans = st.lists(st.tuples(st.integers(0, 290), st.integers(0, 290)), max_size=3)
    values = st.sampled_from([0.0, 0.0, 1.5, LOWEST * 0.75, LOWEST, math.nan])

    @settings(max_examples=15, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck))
    @given(st.lists(st.tuples(spans, values, st.sampled_from([LOWEST, -math.inf])), min_size=4, max_size=4))
    def agrees(rows):
        mask = torch.empty(4, 290)
        for row, (open_spans, value, fill) in zip(mask, rows, strict=True):
            row.fill_(fill)
            for number, (first, end) in enumerate(open_spans):
                row[first:end] = value if number else 0.0
        tensors = [*factors(2, 290), (mask == 0 if kind == "boolean" else mask).view(2, 1, 2, 290)]
        ran = observe(model, *tensors)
        assert ran.kernels == {"attention": 1}
        assert_same(ran.output, attend(*tensors))

    agrees()
