"""Experts and routers that differ from the patterns in one respect. There are N tokens, experts and columns."""

import pytest
import torch
import torch.nn.functional as F

from fxfuse.runtime.schedules import launches
from tests.near_misses.tables import N, Outcome, assert_outcome, cases, last, poked

K = 2
GROUPED = torch.ops.aten._grouped_mm.default


def stack(m):
    """A stack of weights that is a parameter's view."""
    return m.packed.view(N, K, N)


def route(x):
    return x.softmax(-1).topk(K)


def selected(x, weights, ids):
    return (weights[ids] @ x.unsqueeze(-1)).squeeze(-1)


def summed(rows, gates, axis=1):
    return (rows.view(N, K, -1) * gates.unsqueeze(-1)).sum(axis)


def batched(router=route, product=selected, total=summed, repeat=lambda x: x.repeat_interleave(K, 0)):
    def function(m, q, k, v):
        gates, ids = router(k[0])
        return total(product(repeat(q[0]), v, ids.reshape(-1)), gates)

    return function


def after_product(step):
    return batched(product=lambda x, weights, ids: step(selected(x, weights, ids), weights, ids))


def in_groups(scores, mark=1, start=torch.zeros_like, score=lambda groups: groups.max(-1).values):
    by_group = score(scores.view(N, 2, 2))
    marks = start(by_group).scatter_(1, by_group.topk(1).indices, mark)
    return torch.where(marks.unsqueeze(-1).expand(N, 2, 2).reshape(N, N).bool(), scores, scores - 9).topk(K)


def one_by_one(scores):
    best, first = scores.max(-1, keepdim=True)
    second, other = scores.scatter(-1, first, -torch.inf).max(-1, keepdim=True)
    return torch.cat([best, second], -1), torch.cat([first, other], -1)


def gathered(scores, index):
    ids = scores.topk(K).indices
    return scores.gather(1, index(ids)), ids


def dropped(m, q, k, v):
    gates, ids = route(k[0])
    ids[2:, 1] = N
    rows = selected(q[0].repeat_interleave(K, 0), v, ids.reshape(-1).clamp(0, N - 1))
    return summed(rows.masked_fill((ids.reshape(-1) >= N).unsqueeze(-1), 0.0), gates)


WHOLE = {"router": 1, "experts": 1}
SELECTED = {
    Outcome(
        **WHOLE, left={"sum": 0, "index": 0, "topk": 0, "scatter": 0, "cat": 0, "softmax": 0, "repeat_interleave": 0}
    ): {
        "as transformers writes it": batched(),
        "transposed weights": batched(product=lambda x, w, ids: (x.unsqueeze(1) @ w[ids]).squeeze(1)),
        "transposed after the selection": batched(product=lambda x, w, ids: (x.unsqueeze(1) @ w[ids].mT).squeeze(1)),
        "index_select": batched(product=lambda x, w, ids: (w.index_select(0, ids) @ x[..., None]).squeeze(-1)),
        "a bias": after_product(lambda rows, w, ids: rows + w[0][ids]),
        "gates before the view": batched(total=lambda rows, g: (rows * g.reshape(-1, 1)).view(N, K, N).sum(1)),
        "a needless clamp": batched(product=lambda x, w, ids: selected(x, w, ids.clamp(0, N - 1))),
        "a needless mask": after_product(lambda rows, w, ids: rows.masked_fill((ids >= N).unsqueeze(-1), 0.0)),
        "groups by their maximum": batched(in_groups),
        "groups by a sum": batched(lambda x: in_groups(x, score=lambda groups: groups.topk(2).values.sum(-1))),
        "groups that are marked with zero": batched(lambda x: in_groups(x, 0, torch.ones_like)),
        "groups that are all marked": batched(lambda x: in_groups(x, 1, torch.ones_like)),
        "groups that are not marked": batched(lambda x: in_groups(x, 0)),
        "one best score after another": batched(one_by_one),
        "the best score is subtracted": batched(lambda x: (x - x.topk(1).values).exp().topk(K)),
    },
    Outcome(**WHOLE, left={"sum": 1}): {
        "a sum over the tokens": batched(total=lambda rows, gates: summed(rows, gates, 0)),
        "a sum that keeps its axis": batched(total=lambda rows, g: (rows.view(N, K, N) * g[..., None]).sum(1, True)),
        "a gate for each token": batched(total=lambda rows, gates: summed(rows, gates[:, :1])),
        "a gate for each column": batched(total=lambda rows, g: (rows.view(N, K, N) * g.repeat(1, 2)[:, None]).sum(1)),
        "two gates": batched(total=lambda rows, gates: summed(rows * gates.reshape(-1, 1), gates)),
        "no gates": batched(total=lambda rows, gates: rows.view(N, K, N).sum(1)),
        "other runs than the tokens'": batched(total=lambda rows, g: (rows.view(K, N, N) * g.view(K, N, 1)).sum(1)),
        "a sum in another dtype": batched(
            total=lambda rows, g: (rows.view(N, K, N) * g[..., None]).sum(1, dtype=torch.float64)
        ),
        "rows that are returned too": batched(total=lambda rows, gates: (summed(rows, gates), rows)),
        "gates that are written": batched(total=lambda rows, g: (own := g * 1.5, summed(rows, own), poked(own))[1:]),
        "a bias by other ids": after_product(lambda rows, w, ids: rows + w[0][ids.flip(0)]),
        "a bias of one column": after_product(lambda rows, w, ids: rows + w[0, :, :1][ids]),
        "a scaled bias": after_product(lambda rows, w, ids: rows.add(w[0][ids], alpha=2)),
        "a mask that hides rows": after_product(lambda rows, w, ids: rows.masked_fill((ids >= 2).unsqueeze(-1), 0.0)),
    },
    Outcome(experts=1, left={"topk": 1}, said="routed linear + activation"): {
        "a mask of ids that are written": dropped
    },
    Outcome(**WHOLE, left={"clamp": 1}): {
        "a clamp from above": batched(product=lambda x, w, ids: selected(x, w, ids.clamp(0, N - 2))),
        "a clamp from below": batched(product=lambda x, w, ids: selected(x, w, ids.clamp(1, N - 1))),
    },
    Outcome(**WHOLE, left={"index": 1}): {"negative ids": batched(product=lambda x, w, ids: selected(x, w, ids - N))},
    Outcome(**WHOLE, left={"repeat": 1}): {"tokens in turn": batched(repeat=lambda x: x.repeat(K, 1))},
    Outcome(**WHOLE, left={"repeat_interleave": 1}): {
        "repeated columns": batched(repeat=lambda x: x.view(2 * N, 2).repeat_interleave(2, 1)),
        "tokens that are written": batched(repeat=lambda x: (x.repeat_interleave(K, 0), poked(x))[0]),
    },
    Outcome(**WHOLE, left={"softmax": 1}): {"a softmax over the tokens": batched(lambda x: x.softmax(0).topk(K))},
    Outcome(**WHOLE, left={"gather": 1}): {
        "a gather by other indices": batched(lambda x: gathered(x, lambda ids: N - 1 - ids)),
    },
    Outcome(**WHOLE, left={"max": 1}): {
        "groups of every other column": batched(lambda x: in_groups(x, score=lambda groups: groups.max(1).values)),
    },
    Outcome(experts=1, left={"topk": 1}): {
        "the lowest scores": batched(lambda x: x.topk(K, largest=False)),
        "each expert chooses tokens": batched(lambda x: [each.view(N, K) for each in x.topk(K, 0)]),
    },
    Outcome(left={"matmul": 1}): {
        "two columns for each weight": lambda m, q, k, v: v[k[0, 0].topk(K).indices] @ q[:K, :, :2],
        "one row for all weights": lambda m, q, k, v: v[k[0, 0].topk(K).indices] @ q[:1, :, :1],
        "weights that are written": lambda m, q, k, v: last(
            chosen := v[k[0, 0].topk(K).indices], poked(v), chosen @ q[:K, :, :1]
        ),
        "a mask selects columns": lambda m, q, k, v: v[:, k[0, 0].topk(N).indices] @ q[..., :1],
    },
    Outcome("it does not multiply single rows"): {
        "a parameter and two columns": lambda m, q, k, v: stack(m)[k[0, 0].topk(K).indices] @ q[:K, :, :2],
    },
    Outcome("kernels take float32"): {
        "float64": lambda m, q, k, v: selected(q[0, :K].double(), stack(m).double(), k[0, 0].topk(K).indices),
    },
}


@pytest.mark.parametrize(("outcome", "function"), cases(SELECTED))
def test_selected_weights(outcome, function):
    assert_outcome(outcome, function)


def restored(rows, order):
    return torch.empty_like(rows).index_copy_(0, order, rows)


def by_inverse(rows, order):
    inverse = torch.empty_like(order)
    inverse[order] = torch.arange(len(order))
    return rows[inverse]


def by_changed_inverse(rows, order):
    inverse = torch.empty_like(order)
    inverse[order] = poked(torch.arange(len(order)))
    return rows[inverse]


def put_back_twice(rows, order):
    target = torch.empty_like(rows)
    alias = target.view(rows.shape)
    target.index_copy_(0, order, rows)
    alias.index_copy_(0, order, -rows)
    return target


def ends_of(ids, low=0, high=N - 1, bins=N):
    return torch.histc(ids.float(), bins, low, high).cumsum(0, dtype=torch.int32)


def grouped(
    sort=torch.sort,
    tokens=lambda x, order: x[order // K],
    ends=ends_of,
    product=lambda rows, weights, ends, ids: GROUPED(rows, weights, ends),
    step=None,
    restore=restored,
):
    def function(m, x, scores, weights):
        gates, ids = route(scores)
        ordered, order = sort(ids.reshape(-1))
        rows = product(tokens(x, order), weights, ends(ordered), ordered)
        return summed(restore(step(rows, ordered, order, x) if step else rows, order), gates)

    return function


def sorted_and_put_back(x):
    order = x[:, 0].long().sort().indices
    return x[order][order.argsort()]


SORTED = {
    Outcome(**WHOLE, left={"sort": 0, "histc": 0, "index": 0, "sum": 0}): {
        "as transformers writes it": grouped(),
        "an inverse": grouped(restore=by_inverse),
        "argsort": grouped(restore=lambda rows, order: rows[order.argsort()]),
        "a stable sort": grouped(sort=lambda ids: ids.sort(stable=True)),
        "repeated before the sort": grouped(tokens=lambda x, order: x.repeat_interleave(K, 0)[order]),
        "a bias": grouped(step=lambda rows, ids, order, x: rows + x[ids]),
    },
    Outcome(**WHOLE, left={"sort": 0, "sum": 1}): {
        "an activation": grouped(step=lambda rows, ids, order, x: F.gelu(rows) * x[0]),
        "a residual": grouped(step=lambda rows, ids, order, x: rows + x[order // K]),
    },
    Outcome(**WHOLE, left={"sort": 1}): {
        "another sort with no product": lambda m, x, *others: grouped()(m, sorted_and_put_back(x), *others),
        "another sort of one number": lambda m, x, *others: (grouped()(m, x, *others), x[0, 0].long().sort()[0] * 2),
    },
    Outcome("a size depends on the data", left={"sort": 1}): {
        "ids that the data selects": grouped(
            sort=lambda ids: ids[ids >= 0].sort(),
            product=lambda rows, w, ends, ids: GROUPED(w[0][ids], w, ends),
            restore=lambda rows, order: rows[order.argsort()][torch.arange(N * K)],
        ),
    },
    Outcome("its rows are not just sorted", left={"sort": 1}): {
        "a descending sort": grouped(sort=lambda ids: ids.sort(descending=True)),
        "tokens in turn": grouped(tokens=lambda x, order: x[order % N]),
        "fewer tokens": grouped(tokens=lambda x, order: x[order // (2 * K)]),
        "shifted tokens": grouped(tokens=lambda x, order: x[(order + 1) // (2 * K)]),
        "unsorted rows": grouped(tokens=lambda x, order: x.repeat_interleave(K, 0)),
        "tokens that are written": grouped(tokens=lambda x, order: (x[order // K], poked(x))[0]),
        "wider bins": grouped(ends=lambda ids: ends_of(ids, 0, 2 * N)),
        "lower bins": grouped(ends=lambda ids: ends_of(ids, -N)),
        "counts of other ids": grouped(ends=lambda ids: ends_of(ids // 2)),
        "a sum over the rows": grouped(step=lambda rows, ids, order, x: rows - rows.mean(0)),
        "a softmax over the rows": grouped(step=lambda rows, ids, order, x: rows.softmax(0)),
        "an unsorted operand": grouped(step=lambda rows, ids, order, x: rows * x.repeat(K, 1)),
        "ids along the columns": grouped(step=lambda rows, ids, order, x: rows * ids),
        "a flip": grouped(step=lambda rows, ids, order, x: rows.flip(0)),
        "rows that are written": grouped(step=lambda rows, ids, order, x: poked(rows)),
        "never put back": grouped(restore=lambda rows, order: rows),
        "sorted twice": grouped(restore=lambda rows, order: rows[order]),
        "put back along the columns": grouped(
            restore=lambda rows, order: torch.empty_like(rows).index_copy_(1, order, rows)
        ),
        "ids of int16": grouped(sort=lambda ids: ids.short().sort()),
        "ids that are written": grouped(sort=lambda ids: (own := ids.clone(), own.sort(), poked(own))[1]),
        "ends that are not the sort's": grouped(ends=lambda ids: torch.arange(2, 2 * N + 1, 2, dtype=torch.int32)),
        "counts that are not summed": grouped(ends=lambda ids: torch.histc(ids.float(), N, 0, N - 1).int() * 0 + 8),
        "ends in int64 first": grouped(ends=lambda ids: torch.histc(ids.float(), N, 0, N - 1).long().cumsum(0).int()),
        "an order in int32": grouped(tokens=lambda x, order: x[order.int() // K]),
        "tokens by a tensor": grouped(tokens=lambda x, order: x[order // torch.full((), K)]),
        "tokens from the end": grouped(tokens=lambda x, order: x[order // -K]),
        "an order that selects rows": grouped(step=lambda rows, ids, order, x: rows + x[order.clamp(max=N - 1)]),
        "a table by the counts": grouped(step=lambda rows, ids, order, x: rows + x[ends_of(ids) // 3].repeat(K, 1)),
        "an order that is changed": grouped(tokens=lambda x, order: x[torch.where(order < 3, order + 1, order) // K]),
        "put back into other rows": grouped(restore=lambda rows, order: (rows * 0).index_copy_(0, order, rows)),
        "put back in reverse": grouped(restore=lambda rows, order: restored(rows, torch.arange(N * K).flip(0))),
        "other rows are put back": grouped(
            restore=lambda rows, order: (
                torch.empty_like(rows).index_copy_(0, order, torch.eye(N * K, dtype=rows.dtype)) + restored(rows, order)
            )
        ),
        "the order itself is put back": grouped(
            restore=lambda rows, order: restored(rows, order) * order[order.argsort()][:, None]
        ),
        "an order as a column": grouped(step=lambda rows, ids, order, x: rows * order.unsqueeze(1)),
        "a reversed inverse": grouped(restore=lambda rows, order: rows[order.argsort(descending=True)]),
        "an inverse whose steps are written": grouped(restore=by_changed_inverse),
        "a table by the inverse": grouped(step=lambda rows, ids, order, x: rows + x.repeat(K, 1)[order.argsort()]),
        "put back into an input": lambda m, x, scores, weights: grouped(
            restore=lambda rows, order: weights[0].index_copy_(0, order, rows)
        )(m, x, scores, weights),
        "put back twice into one tensor": grouped(restore=put_back_twice),
        "an order that is rounded": grouped(
            restore=lambda rows, order: rows[torch.where(order < 0, torch.zeros(1).half(), order).argsort()]
        ),
        "an order that is shifted": grouped(tokens=lambda x, order: x[(order + 1).clamp(max=N * K - 1) // K]),
        "tokens as a column": grouped(step=lambda rows, ids, order, x: rows * (order // K).unsqueeze(1)),
        "a table by a mask": grouped(
            restore=lambda rows, order: restored(rows, order) + torch.eye(N * K)[rows.sum(1) < 999][order.argsort()]
        ),
        "a random step": grouped(step=lambda rows, ids, order, x: F.rrelu(rows, training=True)),
        "one bin for all ids": grouped(
            ends=lambda ids: ends_of(ids, 0, 0, 1), product=lambda rows, w, ends, ids: GROUPED(rows, w[:1], ends)
        ),
        "counts as the ends": grouped(
            sort=lambda ids: ids.clamp(min=N - 1).sort(), ends=lambda ids: torch.histc(ids.float(), N, 0, N - 1).int()
        ),
        "a dtype for the result": grouped(product=lambda rows, w, ends, ids: GROUPED(rows, w, ends, None, rows.dtype)),
        "weights in the sorted order": grouped(
            ends=lambda ids: ends_of(ids, 0, N * K - 1, N * K),
            product=lambda rows, w, ends, ids: GROUPED(rows, w[ids], ends),
        ),
        "groups along the inner axis": grouped(
            ends=lambda ids: ends_of(ids, 0, N * K - 1, N * K),
            product=lambda rows, w, ends, ids: GROUPED(rows, w[0], ends).sum(1),
        ),
    },
}


def whole_numbers():
    """Small whole numbers keep bfloat16 exact, and a row has as many columns as there are pairs."""
    x, weights = torch.randint(-2, 3, (N, N * K)).bfloat16(), torch.randint(-2, 3, (N, N * K, N * K)).bfloat16()
    return x, torch.randn(N, N), weights


@pytest.mark.parametrize(("outcome", "function"), cases(SORTED))
def test_sorted_rows(outcome, function):
    assert_outcome(outcome, function, *whole_numbers())


def test_weights_that_are_written_after_their_product_are_read_before():
    def function(m, x, scores, weights):
        return grouped(restore=lambda rows, order: (restored(rows, order), poked(weights))[0])(m, x, scores, weights)

    assert_outcome(Outcome(**WHOLE, left={"sum": 1}), function, *whole_numbers())


def test_rows_that_are_put_back_twice_stay_two_tensors():
    def twice(rows, order):
        first, second = restored(rows, order), restored(rows, order)
        return poked(first) + second

    assert_outcome(Outcome(**WHOLE), grouped(restore=twice), *whole_numbers())


def test_rows_that_are_put_back_and_then_written_are_read_before():
    def function(m, x, scores, weights):
        def again(rows, order):
            rows = by_inverse(rows, order)
            return grouped(tokens=lambda _, order: (rows[order], poked(rows))[0])(m, x, scores, weights).repeat(K, 1)

        return grouped(restore=again)(m, x, scores, weights)

    outcome = Outcome("its rows are not just sorted", **WHOLE, left={"sort": 1})
    assert_outcome(outcome, function, *whole_numbers())


def spread(scores, fill=-torch.inf, axis=1, ids=lambda ids: ids):
    best, chosen = scores.topk(K, axis)
    return torch.full_like(scores, fill).scatter(axis, ids(chosen), best).sigmoid()


def dense(
    scales=lambda x: spread(x).T,
    copies=lambda x: x.repeat(N, 1),
    scaled=torch.mul,
    up=torch.matmul,
    split=lambda rows: rows.chunk(2, -1),
    act=torch.mul,
    down=torch.matmul,
    total=lambda terms: terms.sum(0),
):
    def function(m, q, k, v):
        rows = scaled(copies(q[0]), scales(k[0]).reshape(-1, 1)).view(N, -1, N)
        return total(down(act(*split(up(rows, torch.cat([v, k], -1)))), q))

    return function


def scattered(scores, top_axis=1, axis=1):
    best, chosen = scores.topk(K, top_axis)
    return torch.zeros_like(scores).scatter(axis, chosen, best)


def on_selected_tokens(m, q, k, v):
    tokens = (k[0, 0] < 9).nonzero()[:, 0]
    torch._check(tokens.shape[0] > 1)
    return dense(lambda x: spread(x[tokens]).T, lambda x: x[tokens].repeat(N, 1))(m, q, k, v)


DENSE = {
    Outcome(router=1, experts=2, left={"matmul": 0, "repeat": 0}): {
        "as Llama 4 writes it": dense(act=lambda gate, up: F.silu(gate) * up),
    },
    Outcome(matmul=1, left={"matmul": 1}): {
        "a matrix as the last weight": dense(down=lambda hidden, w: hidden @ w[0]),
    },
    Outcome(left={"matmul": 2}): {
        "the others count a little": dense(lambda x: spread(x, 0.0).T),
        "scales that are not transposed": dense(spread),
        "each expert chooses tokens": dense(lambda x: spread(x, axis=0).T),
        "other indices": dense(lambda x: spread(x, ids=lambda ids: N - 1 - ids).T),
        "scales with a bias": dense(lambda x: (spread(x) + x).T),
        "tokens in runs": dense(copies=lambda x: x.repeat_interleave(N, 0)),
        "tokens that are written": dense(copies=lambda x: (x.repeat(N, 1), poked(x))[0]),
        "an activation that is not zero at zero": dense(act=lambda gate, up: gate.sigmoid() + up),
        "one half": dense(act=lambda gate, up: gate.relu()),
        "a sum over the tokens": dense(total=lambda terms: terms.sum(1)),
        "a sum that keeps its axis": dense(total=lambda terms: terms.sum(0, True)),
        "a sum over pairs of experts": dense(total=lambda terms: terms.view(2, 2 * N, N).sum(0)),
        "a sum in float64": dense(total=lambda terms: terms.sum(0, dtype=torch.float64)),
        "one last weight for all experts": dense(down=lambda hidden, w: hidden @ w[:1]),
        "one input for all experts": dense(up=lambda rows, w: rows.flatten(1) @ w.repeat(1, N, 1)),
        "a bias": dense(up=lambda rows, w: rows @ w + 1),
        "a sort for a split": dense(split=lambda rows: rows.sort(), down=lambda hidden, w: hidden @ w.repeat(1, 2, 1)),
        "halves of two tensors": dense(split=lambda rows: (rows.chunk(2, -1)[0], rows.cos().chunk(2, -1)[1])),
        "a split of the tokens": dense(
            split=lambda rows: rows.chunk(2, 1), down=lambda hidden, w: hidden @ w.repeat(1, 2, 1)
        ),
        "scales that are added": dense(scaled=torch.add),
        "a number for a scale": dense(scaled=lambda copies, scales: copies * 2),
        "scales that are flipped": dense(lambda x: spread(x).flip(0)),
        "scales with a second factor": dense(lambda x: (spread(x) * x.flip(0)).T),
        "a scatter along the tokens": dense(lambda x: scattered(x, axis=0).T),
        "a scatter of each expert's best": dense(lambda x: scattered(x, top_axis=0).T),
        "a scatter that is written": dense(lambda x: poked(scattered(x)).relu().T),
        "copies that are written": dense(copies=lambda x: poked(x.repeat(N, 1).T).T),
        "tokens that the data selects": on_selected_tokens,
        "halves of the tokens": dense(act=lambda gate, up: torch.cat([gate, up], -1).chunk(2, 1)[0].view(N, N, N)),
        "scales with no scatter": dense(lambda x: x.sigmoid().T),
        "a scatter into the scores": dense(lambda x: x.scatter(1, x.topk(K).indices, x.topk(K).values * 2).T),
        "the best along the tokens": dense(lambda x: spread(x.T, ids=lambda ids: x.topk(K, 0).indices.T).T),
        "more values than indices": dense(lambda x: torch.zeros_like(x).scatter(1, x.topk(K).indices, x).T),
        "the best of fewer scores": dense(
            lambda x: torch.zeros_like(x).scatter(1, x[:2].topk(K).indices, x[:2].topk(K).values).T
        ),
    },
}


@pytest.mark.parametrize(("outcome", "function"), cases(DENSE))
def test_experts_with_an_input_of_zero(outcome, function):
    assert_outcome(outcome, function)


def hidden(step):
    """Experts whose product goes through `step`, and is returned as it is."""
    return batched(total=lambda rows, gates: step(rows))


def with_bias(table, index=lambda ids: ids):
    return after_product(lambda rows, w, ids: rows + table(w)[index(ids)])


def ids_of(k):
    return k[0, 0].topk(K).indices


def written_later(first, tensor):
    return (first, poked(tensor))[0]


def twice(first, second=selected):
    """Two products, with a write to the first one's result after the second has read it."""

    def product(x, w, ids):
        rows = first(x, w, ids)
        return written_later(second(rows, w, ids), rows)

    return batched(product=product)


def from_column(rows, w, ids):
    return (w[ids] @ rows).squeeze(-1)


def unrepeated(total):
    return batched(repeat=lambda x: x.repeat(K, 1), total=total)


def one_token(x, scores, weights):
    gates, ids = route(scores)
    return (selected(x.repeat_interleave(K, 0), weights, ids).view(1, K, N) * gates.view(1, K, 1)).sum(1)


AROUND = {
    Outcome(router=1, experts=2, left={"sum": 1}): {
        "a product that is written later": twice(selected),
        "a product with a bias that is written later": twice(lambda x, w, ids: selected(x, w, ids) + w[0][ids]),
    },
    Outcome(**WHOLE, left={"sum": 1, "squeeze": 1}): {
        "columns that are written later": twice(lambda x, w, ids: x[..., None].sin(), from_column),
    },
    Outcome(router=1, experts=2, left={"mul": 0}): {
        "products by other ids": lambda m, q, k, v: last(
            ids := route(k[0])[1].reshape(-1), x := q[0].repeat(K, 1), selected(x, v, ids) * selected(x, v, ids.flip(0))
        ),
    },
    Outcome(**WHOLE, left={"ge": 1}): {
        "a needless mask on rows that are written": after_product(
            lambda rows, w, ids: poked(rows.masked_fill((ids >= N).unsqueeze(-1), 0.0)) + rows
        ),
        "a needless mask before a write": after_product(
            lambda rows, w, ids: written_later(rows.masked_fill((ids >= N).unsqueeze(-1), 0.0), rows)
        ),
    },
    Outcome(**WHOLE, left={"index": 1}): {
        "a bias whose table is written": after_product(
            lambda rows, w, ids: (table := w[0] * 2, rows + written_later(table[ids], table))[1]
        ),
        "a bias that is written": after_product(lambda rows, w, ids: (bias := w[0][ids], poked(bias), rows + bias)[2]),
        "a bias of integers": with_bias(lambda w: (w[0] * 3).long()),
        "a bias by a matrix of ids": after_product(lambda rows, w, ids: rows + w[0][ids[:, None]]),
    },
    Outcome(**WHOLE, left={"sum": 1}): {
        "the rows' bits": batched(total=lambda rows, g: summed(rows.view(torch.int32), g)),
        "halves of rows": unrepeated(lambda rows, g: (rows.view(N, N, K) * g.repeat(1, 2)[..., None]).sum(1)),
        "a sum of each row": unrepeated(lambda rows, g: (rows * g.reshape(-1, 1)).sum(1, True)),
        "a sum that is written": batched(total=lambda rows, g: poked(summed(rows, g))),
        "gates in float64": batched(total=lambda rows, g: summed(rows, g.double())),
        "a sum in half precision": batched(
            total=lambda rows, g: (rows.view(N, K, N) * g[..., None]).sum(1, dtype=torch.float16)
        ),
    },
    Outcome(**WHOLE, left={"mean": 1}): {
        "a mean": batched(total=lambda rows, g: (rows.view(N, K, N) * g[..., None]).mean(1)),
    },
    Outcome(**WHOLE, left={"mul": 2}): {
        "three slices": hidden(lambda rows: rows[:, :1] * rows[:, 1:2] * rows[:, 2:3]),
    },
    Outcome(**WHOLE, left={"exp": 2}): {
        "an empty slice": hidden(lambda rows: (rows[:, :0].exp(), rows[:, 1:].exp())),
    },
    Outcome(**WHOLE, left={"chunk": 1}): {
        "slices that are returned": hidden(lambda rows: rows.chunk(2, -1)),
    },
    Outcome(**WHOLE, left={"mul": 0}): {
        "some alternating columns": batched(
            product=lambda x, w, ids: (x.unsqueeze(1) @ w.repeat(1, 1, 2)[ids]).squeeze(1),
            total=lambda rows, gates: rows[:, 0:4:2].sigmoid() * rows[:, 1:4:2],
        ),
        "odd columns first": batched(
            product=lambda x, w, ids: (x.unsqueeze(1) @ w[ids]).squeeze(1) + w[0][ids],
            total=lambda rows, gates: rows[:, 1::2].sigmoid() * rows[:, ::2],
        ),
    },
    Outcome(matmul=1): {
        "selected weights and a matrix": lambda m, q, k, v: v[k[0, 0].topk(N).indices] @ q[0, :, :1],
    },
    Outcome(left={"matmul": 1}): {
        "weights of integers": lambda m, q, k, v: (v * 9).long()[ids_of(k)] @ (q[:K, :, :1] * 9).long(),
        "empty weights": lambda m, q, k, v: v[:, :0][ids_of(k)] @ q[:K, :, :1],
        "a matrix of ids": lambda m, q, k, v: v[0][k[0].topk(K).indices] @ q[..., :1],
        "ids that the data selects": lambda m, q, k, v: v[ids := (k[0, 0] > 0).nonzero()[:, 0]] @ q[ids, :, :1],
        "selected columns": lambda m, q, k, v: q[:K] @ v[..., :1][ids_of(k)],
    },
    Outcome(experts=1, left={"index": 1}): {
        "the values as ids": lambda m, q, k, v: v[(k[0, 0].abs() % N - N).long().topk(K).values] @ q[:K, :, :1],
        "ids from a sort": lambda m, q, k, v: v[k[0, 0].sort().indices] @ q[..., :1],
        "ids that are negated": lambda m, q, k, v: v[-ids_of(k)] @ q[:K, :, :1],
    },
    Outcome(experts=1, left={"index_select": 1}): {
        "an axis from the end": lambda m, q, k, v: v.index_select(-3, k[0, 0].sort().indices) @ q[..., :1],
    },
    Outcome(experts=1, left={"topk": 1, "sum": 0}): {
        "one token and no norm": lambda m, q, k, v: one_token(q[0, 0][None], k[0, 0], v),
        "gates whose ids are written": batched(
            lambda x: last(top := x.topk(K), ids := top.indices.clone(), poked(top.indices), (top.values, ids))
        ),
    },
    Outcome(**WHOLE, left={"repeat_interleave": 0}): {
        "tokens with more axes": lambda m, q, k, v: batched()(m, q[None, 0].view(1, 2, 2, N).flatten(1, 2), k, v),
        "tokens from other columns": lambda m, q, k, v: batched()(m, [q[:2, :, :2].clone().view(N, N)], k, v),
    },
    Outcome(**WHOLE, left={"repeat_interleave": 1}): {
        "tokens whose view is written": lambda m, q, k, v: batched()(m, [poked(q[:2, :2].clone().view(N, N))], k, v),
    },
}


@pytest.mark.parametrize(("outcome", "function"), cases(AROUND))
def test_the_steps_around_a_product(outcome, function):
    assert_outcome(outcome, function)


@pytest.mark.parametrize(
    ("layout", "columns", "is_interleaved"),
    [
        (torch.Tensor.adjoint, (slice(0, N, 2), slice(1, N, 2)), True),
        (torch.Tensor.adjoint, (slice(0, 2), slice(2, N)), False),
        (torch.Tensor.contiguous, (slice(0, N, 2), slice(1, N, 2)), False),
    ],
    ids=["control", "biases that do not alternate", "an [out, in] weight"],
)
def test_alternating_columns_are_loaded_together(layout, columns, is_interleaved):
    def function(m, q, k, v):
        x, ids, weights, table = q[0].repeat_interleave(K, 0), route(k[0])[1].reshape(-1), layout(v), k[1]
        gate, up = (selected(x, weights[:, i::2], ids) + table[:, own][ids] for i, own in enumerate(columns))
        return gate.sigmoid() * up

    with launches() as launched:
        assert_outcome(Outcome(**WHOLE, left={"mul": 0, "add": 0}), function)
    assert launched[-1].spec.interleaved == is_interleaved


@pytest.mark.sweep
def test_a_number_of_choices_that_varies():
    def function(m, q, k, v):
        weights, count = m.w[:, None] * m.w, len(q)
        rows = selected(m.w[:2].repeat(count, 1), weights, m.b.topk(2).indices.repeat(count))
        best, chosen = m.w.topk(count // 2)
        scales = torch.zeros_like(m.w).scatter(1, chosen, best)
        return (
            (rows.view(2, count, N) * q[:2, :, :1]).sum(1),
            dense(lambda _: scales.T)(m, weights, weights, weights),
        )

    assert_outcome(Outcome(experts=1), function, static=False)
