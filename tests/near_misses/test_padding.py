"""Which products may skip a batch's padded rows, and what looks as if it let them."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
import transformers

import fxfuse
from fxfuse.codegen.attention.spec import Span
from fxfuse.codegen.matmul import kernel, tiles
from fxfuse.codegen.tiles import Tile
from fxfuse.frontend.analysis import analyse
from fxfuse.options import Options
from fxfuse.runtime.schedules import launches
from fxfuse.runtime.spans import ROW_ORDER, row_order
from testbed import models
from tests.near_misses.tables import Outcome, assert_outcome
from tests.support import STRICT, Block, assert_same, check, swept

N = 8  # the batch size, the length and the width, so that no shape tells the axes apart
# Padded on the right, on the left, at both ends and with a hole. No row is padded at index 3.
MASK = torch.tensor([[index in (3, 3 + row % 3, 3 - row // 2) for index in range(N)] for row in range(N)])


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    """So that tiles are really skipped."""
    monkeypatch.setattr(kernel, "_SKIPPING_ROWS", 1)
    monkeypatch.setattr(tiles, "for_interpreter", lambda spec, sizes: Tile(16, 64, 32))


def heads(x):
    return x.unflatten(-1, (2, N // 2)).transpose(1, 2)


def encoder(
    end=lambda x: x[:, 3], between=lambda x: x, attention=F.scaled_dot_product_attention, split=heads, layers=1
):
    """Each layer has a matmul for q, k and v and one for the output. One more follows `between`."""

    def function(m, x, mask):
        for _ in range(layers):
            q, k, v = (split(F.linear(x, w)) for w in (m.q, m.k, m.v))
            x = x + F.linear(attention(q, k, v, mask[:, None, None]).transpose(1, 2).flatten(2), m.out)
        return end(F.linear(between(x), m.last))

    return function


def run(function, mask=MASK, x=None, **options):
    """Returns both results, how many branches of each matmul may skip rows, and the remarks."""
    model = Block(function, **WEIGHTS)
    x = torch.randn(*mask.shape, N) if x is None else x
    with torch.no_grad():
        untouched = model(x, mask)
        with launches() as seen:
            actual = fxfuse.optimize(model, **STRICT | options)(x, mask)
    skips = [len(launch.spec.skips_rows) for launch in seen if launch.spec.skeleton == "matmul"]
    return actual, untouched, skips, [each for each in fxfuse.report(model).remarks if each.rule == "padding"]


def written_out(fill):
    return lambda q, k, v, seen: (q @ k.mT).masked_fill(~seen, fill).softmax(-1) @ v


def with_sink(q, k, v, seen):
    scores = (q @ k.mT).masked_fill(~seen, -math.inf)
    return torch.cat([scores, q.new_zeros(N, 2, N, 1)], -1).softmax(-1)[..., :-1] @ v


def under_autocast(q, k, v, seen):
    with torch.autocast("cpu", enabled=False):
        seen = ~seen
    return F.scaled_dot_product_attention(q, k, v, ~seen)


def sdpa_on(change):
    return lambda q, k, v, seen: F.scaled_dot_product_attention(*change(q, k, v, seen))


WEIGHTS = dict.fromkeys(("q", "k", "v", "out", "last"), (N, N))
ALL, KEYS, NONE = [3, 1, 1], [2, 0, 0], [0, 0, 0]
WINDOW = lambda: (torch.arange(N)[:, None] + 2 >= torch.arange(N)).expand(N, 1, N, N)  # noqa: E731
CASES = {
    "a class token": (ALL, {}),
    "a token that is padding": (ALL, {"end": lambda x: (x[:, 0], x[:, -1])}),
    "a token picked behind a transpose": (ALL, {"end": lambda x: x.transpose(0, 1)[0]}),
    "some columns of a token": (ALL, {"end": lambda x: x[..., :4].unflatten(-1, (2, 2)).select(2, 1)[:, 0]}),
    "a written-out attention": (ALL, {"attention": written_out(torch.finfo(torch.float32).min)}),
    "a norm": (ALL, {"between": lambda x: F.layer_norm(x, (N,))}),
    "all rows returned": (KEYS, {"end": lambda x: x}),
    "a sequence, not a token": (KEYS, {"end": lambda x: x[3]}),
    "a column, not a token": (KEYS, {"end": lambda x: x[..., 3]}),
    "a sequence behind a transpose": (KEYS, {"end": lambda x: x.transpose(0, 1)[:, 3]}),
    "a mean of the tokens": (KEYS, {"end": lambda x: x.mean(1)}),
    "a token of a slice": (KEYS, {"end": lambda x: x[:, 2:][:, 3]}),
    "a token of a reshape": (KEYS, {"end": lambda x: x.view(4, 16, N)[:, 3]}),
    "tokens mixed": (KEYS, {"between": lambda x: x.cumsum(1)}),
    "tokens as columns": (KEYS, {"between": lambda x: x.mT}),
    "tokens as sequences": (KEYS, {"between": lambda x: x.transpose(0, 1)}),
    "added to its transpose": (NONE, {"between": lambda x: x + x.transpose(0, 1)}),
    "broadcast over a new axis": (KEYS, {"between": lambda x: (x + torch.ones(N, N, N, N))[:, 3]}),
    "a norm without an epsilon": (KEYS, {"between": lambda x: x * x.pow(2).mean(-1, keepdim=True).rsqrt()}),
    "a negative epsilon": (KEYS, {"between": lambda x: x * (x.pow(2).mean(-1, keepdim=True) + -1e-9).rsqrt()}),
    "a variable for an epsilon": (
        KEYS,
        {"between": lambda x: x * (x.pow(2).mean(-1, keepdim=True) + x.maximum(-x)).rsqrt()},
    ),
    "a pole at -1000": (KEYS, {"end": lambda x: (x / (x + 1000))[:, 3]}),
    "an exponential": (KEYS, {"end": lambda x: x.exp()[:, 3]}),
    "no mask": (NONE, {"attention": sdpa_on(lambda q, k, v, seen: (q, k, v))}),
    "only a window": (NONE, {"attention": sdpa_on(lambda q, k, v, seen: (q, k, v, WINDOW()))}),
    "one mask for all sequences": (NONE, {"attention": sdpa_on(lambda q, k, v, seen: (q, k, v, seen[:1]))}),
    "a mask from the keys": (
        NONE,
        {"attention": sdpa_on(lambda q, k, v, seen: (q, k, v, seen & (k[:, :1, 3:4, :1] < 9)))},
    ),
    "a mask that is written": (
        NONE,
        {"attention": sdpa_on(lambda q, k, v, seen: (q, k, v, (~seen).logical_not_() | seen))},
    ),
    "a mask behind a switch of modes": (NONE, {"attention": under_autocast}),
    "keys that are also the queries": ([1, 1, 1], {"attention": sdpa_on(lambda q, k, v, seen: (q, q, v, seen))}),
    "an attention sink": ([2, 1, 1], {"attention": with_sink}),
}


@pytest.mark.parametrize("name", CASES)
def test_rows_are_skipped_only_where_nothing_needs_them(name):
    expected, parts = CASES[name]
    actual, untouched, skips, _ = run(encoder(**parts))
    assert_same(actual, untouched)
    assert skips == expected


def test_a_mask_that_each_layer_builds_again_is_read_once():
    model = Block(encoder(layers=3), **WEIGHTS)
    found = analyse(model, (torch.randn(N, N, N), MASK), {}, Options(kernels="triton", strict=True), keeps_history=True)
    (order,) = found.histories[0].graphs["clean-up"].find_nodes(op="call_function", target=ROW_ORDER)
    assert (len(order.args[0]), sum(bool(getattr(use.op.spec, "skips_rows", ())) for use in found.uses)) == (1, 7)


@pytest.mark.parametrize(
    ("expected", "attention"),
    [
        (NONE, sdpa_on(lambda q, k, v, seen: (q, k.transpose(0, 2), v.transpose(0, 2), seen))),
        ([2, 1, 1], lambda q, k, v, seen: (q @ k.mT + v).masked_fill(~seen, -math.inf).softmax(-1) @ v),
    ],
    ids=["keys from other sequences", "values that are also a bias"],
)
def test_near_misses_that_need_equal_static_sizes(expected, attention):
    model = Block(encoder(attention=attention, split=lambda x: x.unflatten(-1, (1, N)).transpose(1, 2)), **WEIGHTS)
    x = torch.randn(N, N, N)
    with torch.no_grad(), launches() as seen:
        assert_same(torch.compile(model, backend="fxfuse", dynamic=False, options=STRICT)(x, MASK), model(x, MASK))
    assert [len(each.spec.skips_rows) for each in seen if each.spec.skeleton == "matmul"] == expected


def test_a_mask_is_not_read_before_its_write():
    def function(m, x, mask):
        def attention(q, k, v, _):
            mask[:, 0] = True
            return F.scaled_dot_product_attention(q, k, v, mask[:, None, None] == 1)

        return encoder(attention=attention)(m, x, mask)

    model = Block(function, **WEIGHTS)
    assert check(model, torch.randn(N, N, N), MASK).reasons("fused").count("padded rows") == 0


def test_a_graph_with_no_kernel_says_nothing_of_its_padding():
    assert_outcome(Outcome(), lambda m, q, k, v: q + k, padded_outputs=False)


def test_a_static_cache_keeps_the_rows_of_its_keys():
    model = models.build("llama", layers=1)
    inputs = models.padded_batch(model) | {"past_key_values": models.static_cache(model, 3, 32)}
    found = analyse(model, (), inputs, Options(kernels="triton", strict=True, padded_outputs=False))
    assert any(use.op.spec.writes_cache for use in found.uses)
    assert not any(getattr(use.op.spec, "skips_rows", ()) for use in found.uses)


@pytest.mark.sweep
def test_a_cache_that_the_graph_computes_keeps_its_rows():
    def function(m, x, mask):
        def cached(q, k, v, seen):
            positions, new = torch.arange(N), heads(x)
            return F.scaled_dot_product_attention(q, *(each.index_copy_(2, positions, new) for each in (k, v)), seen)

        return encoder()(m, x, mask), encoder(attention=cached)(m, x.flip(2), mask)

    actual, untouched, skips, _ = run(function)
    assert_same(actual, untouched)
    assert skips == ALL + NONE


def test_the_order_does_not_follow_the_tokens_to_another_device():
    def function(m, x, mask):
        return F.linear(encoder(end=lambda x: x)(m, x, mask).to("meta"), m.out.to("meta"))[:, 3]

    found = analyse(
        Block(function, **WEIGHTS), (torch.randn(N, N, N), MASK), {}, Options(kernels="triton", strict=True)
    )
    assert [len(use.op.spec.skips_rows) for use in found.uses if use.op.spec.skeleton == "matmul"] == [*KEYS, 0]


def test_layers_with_different_masks_need_the_rows_of_both():
    def function(m, x, mask):
        x = encoder(end=lambda x: x)(m, x, mask)
        causal = sdpa_on(lambda q, k, v, seen: (q, k, v, seen & (torch.arange(N) <= torch.arange(N)[:, None] + 4)))
        return encoder(attention=causal)(m, x, mask.flip(0).roll(2, 1))

    actual, untouched, skips, _ = run(function)
    assert_same(actual, untouched)
    assert skips == ALL * 2


@pytest.mark.parametrize("fill", [-math.inf, torch.finfo(torch.float32).min])
def test_a_sequence_that_is_all_padding(fill):
    actual, untouched, skips, _ = run(encoder(attention=written_out(fill)), MASK & (torch.arange(N) > 0)[:, None])
    assert_same(actual, untouched)
    assert skips == ALL


@pytest.mark.parametrize("padded_outputs", [True, False])
def test_a_single_sequence_is_taken_to_be_padded_only_on_request(padded_outputs):
    mask = torch.arange(40)[None] < 5
    actual, untouched, skips, _ = run(encoder(), mask, padded_outputs=padded_outputs)
    assert_same(actual, untouched)
    assert skips == (NONE if padded_outputs else ALL)


def inside(mask):
    """From each sequence's first token to its last."""
    return (mask.cumsum(1) > 0) & (mask.flip(1).cumsum(1).flip(1) > 0)


class TestUnwantedOutputs:
    @pytest.mark.parametrize(
        "view", [lambda x: x, heads, lambda x: x.permute(2, 1, 0)], ids=["rows", "heads", "reversed"]
    )
    def test_they_are_zeros(self, view):
        actual, untouched, skips, (remark,) = run(encoder(end=view), padded_outputs=False)
        assert_same(actual, untouched.mul_(view(inside(MASK)[..., None].repeat(1, 1, N))))
        assert (skips, remark.kind, remark.reason) == (ALL, "fused", "3 matmuls may skip the padded rows")

    def test_a_product_on_transposed_tokens_keeps_its_rows(self):
        actual, untouched, skips, _ = run(encoder(lambda x: x, lambda x: x.transpose(0, 1)), padded_outputs=False)
        assert_same(actual, untouched)
        assert skips == KEYS

    def test_lengths_mark_them_as_a_mask_does(self):
        by_length = sdpa_on(lambda q, k, v, seen: (q, k, v, torch.arange(N) < seen.sum(-1, keepdim=True)))
        actual, untouched, skips, _ = run(encoder(lambda x: x, attention=by_length), padded_outputs=False)
        assert_same(actual, untouched * (torch.arange(N) < MASK.sum(1, keepdim=True))[..., None])
        assert skips == ALL

    def test_a_mean_inside_the_model_still_reads_them(self):
        actual, untouched, skips, (remark,) = run(encoder(end=lambda x: x.mean(1)), padded_outputs=False)
        assert_same(actual, untouched)
        assert (skips, remark.kind) == (KEYS, "declined")

    def test_so_does_the_code_after_a_graph_break(self):
        def function(m, x, mask):
            x = encoder(end=lambda x: x)(m, x, mask)
            torch._dynamo.graph_break()
            return x.mean(1)

        actual, untouched, skips, remarks = run(function, padded_outputs=False)
        assert_same(actual, untouched)
        assert skips == KEYS
        assert all("a graph break may follow" in remark.reason for remark in remarks) and remarks

    def test_a_mask_of_other_tokens_says_nothing_of_the_queries(self):
        def function(m, x, mask):
            seen, other = mask[:, None, None], x.flip(1)
            k, v = (heads(F.linear(other, w)) for w in (m.k, m.v))
            x = F.scaled_dot_product_attention(heads(F.linear(x, m.q)), k, v, seen)
            return F.linear(x.transpose(1, 2).flatten(2), m.out)

        actual, untouched, skips, _ = run(function, padded_outputs=False)
        assert_same(actual, untouched)
        assert skips == [2, 0, 0]

    def test_nor_does_it_when_both_sequences_share_their_positions(self):
        def function(m, x, mask):
            positions, target = x.flip(2), x.flip(1)
            source = encoder(end=lambda x: x)(m, F.linear(x, m.q) + positions, mask)
            q, (k, v) = (
                heads(F.linear(F.linear(target, m.k) + positions, m.q)),
                (heads(F.linear(source, w)) for w in (m.k, m.v)),
            )
            target = F.scaled_dot_product_attention(q, k, v, mask[:, None, None])
            return F.linear(target.transpose(1, 2).flatten(2), m.out)

        actual, untouched, skips, _ = run(function, padded_outputs=False)
        assert_same(actual, untouched)
        assert (skips[-1], sum(skips)) == (0, 8)

    @pytest.mark.parametrize(("dense", "expected"), [(False, ALL), (True, KEYS)])
    def test_a_real_token_that_no_query_sees_is_not_padding(self, dense, expected):
        def attention(q, k, v, seen):
            seen = seen & (torch.arange(N) < torch.arange(N)[:, None])
            return F.scaled_dot_product_attention(q, k, v, seen.flip(0).flip(0) if dense else seen)

        mask = torch.arange(N) <= torch.arange(N)[:, None].flip(0)
        actual, untouched, skips, _ = run(encoder(lambda x: x, attention=attention), mask, padded_outputs=False)
        assert_same(actual, untouched * (mask[..., None] | dense))
        assert skips == expected

    @pytest.mark.parametrize("fullgraph", [False, True])
    def test_the_backend_needs_a_whole_graph(self, fullgraph):
        model = Block(encoder(end=lambda x: x), **WEIGHTS)
        compiled = torch.compile(
            model, backend="fxfuse", fullgraph=fullgraph, options=STRICT | {"padded_outputs": False}
        )
        with torch.no_grad():
            x = torch.randn(N, N, N)
            assert_same(compiled(x, MASK), model(x, MASK) * (inside(MASK)[..., None] | (not fullgraph)))


def test_the_order_lists_each_row_once_and_the_wanted_ones_first():
    spans = torch.tensor([[1, 3, Span.SOLID], [0, 0, Span.SOLID], [2, 2, Span.UNSURE]])[:, None, None]
    order, is_padding = row_order([spans], [], 3, 4)
    assert order.tolist() == [1, 2, 8, 9, 10, 11, ~0, ~3, ~4, ~5, ~6, ~7]
    assert is_padding.flatten().nonzero().flatten().tolist() == [0, 3, 4, 5, 6, 7]
    assert row_order([spans], [-1], 3, 4)[0].tolist() == [1, 2, 3, 7, 8, 9, 10, 11, ~0, ~4, ~5, ~6]


SMALL = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 24, "vocab_size": 50, "pad_token_id": 0}


@pytest.mark.parametrize(
    ("kind", "head", "layers", "options"),
    [
        pytest.param("bert", "AutoModelForSequenceClassification", 1, {}, marks=pytest.mark.oldest),
        swept("bert", "AutoModelForSequenceClassification", 5, {"compiler": "inductor"}),
        swept("bert", "AutoModel", 5, {"compiler": "inductor", "padded_outputs": False}),
        swept("roberta", "AutoModelForMaskedLM", 2, {"padded_outputs": False}),
        swept("modernbert", "AutoModel", 3, {"padded_outputs": False}),
        swept("qwen3", "AutoModel", 2, {"padded_outputs": False}),
    ],
    ids=str,
)
def test_a_model(kind, head, layers, options):
    config = transformers.AutoConfig.for_model(
        kind, num_hidden_layers=layers, **SMALL, num_key_value_heads=2, use_cache=False
    )
    untouched = models.randomise(getattr(transformers, head).from_config(config).eval())
    model = fxfuse.optimize(copy.deepcopy(untouched), **STRICT | options)
    for lengths in ([11, 2, 1], [3, 13, 5, 4]):
        mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
        ids = torch.randint(1, 50, mask.shape) * mask
        with torch.no_grad(), launches() as seen:
            actual, expected = (list(each(ids, attention_mask=mask.long()).values()) for each in (model, untouched))
        assert_same(actual, [each * mask[..., None] if each.dim() == 3 else each for each in expected])
        assert sum(bool(getattr(launch.spec, "skips_rows", ())) for launch in seen) >= 4 * layers
    assert fxfuse.report(model).graphs == 1
