"""A head and its cross-entropy as one op: each spelling, with the logits returned, dropped and never seen."""

import copy
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import fxfuse
from fxfuse.codegen.matmul import loss as chunks
from fxfuse.runtime.schedules import launches
from testbed.training import Stepped, wrong_gradients
from tests.near_misses.tables import fused
from tests.support import STRICT, Block, assert_same, swept
from tests.training.support import check_step

BATCH, TOKENS, WIDTH, CLASSES, CHUNK = 2, 5, 8, 37, 16
CHUNKS = 3
BF16 = torch.bfloat16


@pytest.fixture(autouse=True)
def narrow_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "chunk_width", lambda depth: CHUNK)
    monkeypatch.setattr(chunks, "_MIN_ROWS", 4)


def flat(logits, labels, **settings):
    return F.cross_entropy(logits.float().view(-1, CLASSES), labels.view(-1), **settings)


def head(m, x):
    return F.linear(x, m.w, m.b)


def shifted(logits, labels, **settings):
    return F.cross_entropy(logits[:, :-1].contiguous().view(-1, CLASSES), labels[:, 1:].reshape(-1), **settings)


HEADS = {
    "a bias": head,
    "no bias": lambda m, x: F.linear(x, m.w),
    "stored as [in, out]": lambda m, x: x @ m.transposed,
    "after a norm": lambda m, x: F.linear(F.rms_norm(x, (WIDTH,), m.gain), m.w),
    "a soft cap": lambda m, x: torch.tanh(head(m, x) / 2.0) * 2.0,
    "a learnt scale and shift": lambda m, x: F.linear(x, m.w) * m.gain[0] + m.b,
    "a scale for each row": lambda m, x: F.linear(x, m.w) * x[..., :1],
    "an adapter": lambda m, x: head(m, x) + F.linear(F.linear(x, m.down), m.up) * 0.5,
    "a chunk of -inf": lambda m, x: head(m, x).masked_fill(torch.arange(CLASSES) // CHUNK == 1, -torch.inf),
    "a large offset": lambda m, x: head(m, x) - 100.0,
}
LOSSES = {
    "mean": flat,
    "sum over a count": lambda logits, labels: flat(logits, labels, reduction="sum") / (labels >= 0).sum(),
    "none": lambda logits, labels: flat(logits, labels, reduction="none"),
    "smoothed": lambda logits, labels: flat(logits, labels, label_smoothing=0.2),
    "negative smoothing": lambda logits, labels: flat(logits, labels, label_smoothing=-0.2),
    "class weights": lambda logits, labels: flat(logits, labels, weight=torch.linspace(0.5, 2, CLASSES)),
    "a class is ignored": lambda logits, labels: flat(logits, labels.clamp(min=0), ignore_index=0),
    "all ignored": lambda logits, labels: flat(logits, labels * 0 - 100),
    "shifted": shifted,
    "shifted, none": lambda logits, labels: shifted(logits, labels, reduction="none"),
    "classes second": lambda logits, labels: F.cross_entropy(logits.transpose(1, 2), labels, reduction="none"),
    "tokens first": lambda logits, labels: flat(logits.transpose(0, 1).reshape(-1, CLASSES), labels.T.reshape(-1)),
    "a reshape before a slice": lambda logits, labels: flat(logits.flatten(0, 1)[1::2], labels.flatten()[:5]),
    "a temperature after the shift": lambda logits, labels: flat(logits[:, 1:] / 0.7, labels[:, 1:].contiguous()),
    "nll_loss": lambda logits, labels: F.nll_loss(logits.flatten(0, 1).log_softmax(-1), labels.flatten()),
}
SHAPES = {"w": (CLASSES, WIDTH), "b": (CLASSES,), "transposed": (WIDTH, CLASSES), "gain": (WIDTH,)}
SHAPES |= {"down": (2, WIDTH), "up": (CLASSES, 2)}


def block(head=head, loss=flat, returns=True):
    def function(m, x, labels):
        logits = head(m, x)
        return (loss(logits, labels), logits) if returns else loss(logits, labels)

    return Block(function, **SHAPES)


def inputs(dtype=torch.float32):
    labels = torch.randint(CHUNK, (BATCH, TOKENS))
    labels[:, -1] = torch.tensor([CLASSES - 1, 2 * CHUNK])
    labels[0, 2] = -100
    return torch.randn(BATCH, TOKENS, WIDTH, dtype=dtype, requires_grad=True), labels


def said(remarks):
    return " | ".join(f"{remark.kind}: {remark.reason}" for remark in remarks if remark.rule == "loss")


def check_graph(model, x, labels, **options):
    """Like `check_step` with one seed for each output, but without Dynamo, which would take most of the time."""
    names, weights = zip(*model.named_parameters(), strict=True)

    def function(*tensors):
        return torch.func.functional_call(model, dict(zip(names, tensors, strict=False)), tensors[len(names) :])

    def step(call):
        output = call(*weights, x, labels)
        results = output if isinstance(output, tuple | list) else [output]
        seeds = [torch.linspace(0.5, 1.5, each.numel()).view(each.shape) for each in results]
        wanted = {name: t for name, t in (*zip(names, weights, strict=True), ("x", x)) if t.requires_grad}
        found = torch.autograd.grad(results, list(wanted.values()), seeds, allow_unused=True)
        return Stepped(output, dict(zip(wanted, found, strict=True)))

    gm, remarks = fused(function, weights, (x, labels), trains=True, **options)
    with launches() as launched:
        ours, theirs = step(gm), step(function)
    assert_same(ours.output, theirs.output)
    assert wrong_gradients(ours, theirs) == []
    return said(remarks), Counter(launch.spec.skeleton for launch in launched), str(gm.graph)


def modes(table, quick):
    return [
        pytest.param(row, returns, id=f"{name}-{returns}", marks=() if returns == quick else pytest.mark.sweep)
        for name, row in table.items()
        for returns in (True, False)
    ]


@pytest.mark.parametrize(("head", "returns"), modes(HEADS, quick=False))
def test_each_head(head, returns):
    remark, _, graph = check_graph(block(head, returns=returns), *inputs())
    assert remark.startswith("fused") and ("no logits are kept" in remark) != returns
    assert "cross_entropy" not in graph and "aten.linear" not in graph


@pytest.mark.parametrize(("loss", "returns"), modes(LOSSES, quick=True))
def test_each_loss(loss, returns):
    remark, kernels, graph = check_graph(block(loss=loss, returns=returns), *inputs())
    assert remark.startswith("fused") and "aten.linear" not in graph
    # Returned logits are computed once. Each chunk then has a product for x's gradient and one for the weight's.
    assert kernels["matmul"] == (1 + 2 * CHUNKS if returns else 4 * CHUNKS)


@pytest.mark.parametrize("name", ["a bias", "a soft cap", "after a norm"])
@pytest.mark.parametrize("loss", ["shifted, none", swept("smoothed"), swept("all ignored")])
def test_a_frozen_head_computes_no_logits_twice(name, loss):
    _, kernels, _ = check_graph(block(HEADS[name], LOSSES[loss], returns=False).requires_grad_(False), *inputs())
    recomputed = CHUNKS * (name == "a soft cap")  # its derivative reads the product
    assert kernels["matmul"] == 2 * (1 + CHUNKS + recomputed)  # for 8 rows and for the other 2


def test_logits_that_were_only_read_are_not_computed_again():
    loss, logits = fxfuse.optimize(block(), **STRICT)(*inputs())
    assert logits.double().argmax(-1).shape == (BATCH, TOKENS)
    with launches() as launched:
        loss.backward()
    assert sum(each.spec.skeleton == "matmul" for each in launched) == 2 * CHUNKS


def test_logits_that_need_no_gradient():
    model = block(loss=lambda logits, labels: flat(logits * model.gain[0], labels)).requires_grad_(False)
    model.gain.requires_grad_()
    x, labels = inputs()
    assert said(check_step(model, x.detach(), labels).remarks).startswith("fused")


def soft(labels):
    return F.one_hot(labels.clamp(min=0).view(-1), CLASSES) * 1.0


def with_write(logits, labels):
    logits[..., 0] = 0.0
    return flat(logits, labels)


def with_later_write(logits, labels):
    rows = logits.view(-1, CLASSES)
    logits[..., 0] = 0.0
    return F.cross_entropy(rows, labels.view(-1))


NEAR_MISSES = {
    "not one class for each row": [
        lambda logits, labels: F.cross_entropy(logits.flatten(0, 1), soft(labels)),
        lambda logits, labels: F.cross_entropy(logits.flatten()[:CLASSES], labels[0, 0]),
    ],
    "comes with class weights": [
        lambda logits, labels: flat(logits, labels, weight=torch.ones(37), label_smoothing=0.1)
    ],
    "its log_softmax": [
        lambda logits, labels: F.nll_loss(logits.flatten(0, 1).log_softmax(0), labels.flatten()),
        lambda logits, labels: F.nll_loss(p := logits.flatten(0, 1).log_softmax(1), labels.flatten()) + p.mean(),
        lambda logits, labels: F.nll_loss(logits.flatten(0, 1).log_softmax(1, BF16), labels.flatten()).float(),
    ],
    "not the last axis": [
        lambda logits, labels: F.cross_entropy(logits, labels.new_ones(BATCH, CLASSES)),
        lambda logits, labels: F.cross_entropy(logits.view(1, -1, CLASSES), labels.new_ones(1, CLASSES)),
    ],
    "not torch.float64": [lambda logits, labels: F.cross_entropy(logits.flatten(0, 1).double(), labels.flatten())],
    "not a fused linear's result": [
        lambda logits, labels: F.cross_entropy(logits.flatten(0, 1)[:, :CHUNK], labels.flatten().clamp(max=3)),
        lambda logits, labels: F.cross_entropy(logits.view(CLASSES, -1), labels.new_ones(CLASSES)),
        lambda logits, labels: flat(F.layer_norm(logits, (CLASSES,)), labels),
        lambda logits, labels: flat(logits[:, :1].expand(-1, TOKENS, -1).contiguous(), labels),
        lambda logits, labels: flat(logits[:, 1:] * labels[:, 1:, None], labels[:, 1:].contiguous()),
        lambda logits, labels: flat(logits.double().float(), labels),
        lambda logits, labels: flat(rows := logits.flatten(0, 1), labels) + rows.mean(),
        lambda logits, labels: flat(torch.ones(BATCH, TOKENS, CLASSES), labels) + logits.mean(),
        lambda logits, labels: flat(logits.long().float(), labels) + logits.mean(),
        lambda logits, labels: flat(logits.flip(1), labels),
        lambda logits, labels: flat(logits.double() > 0, labels) + logits.mean(),
    ],
    "comes between its steps": [with_write, with_later_write, lambda logits, labels: flat(logits, logits.argmax(-1))],
    "another loss": [lambda logits, labels: flat(logits, labels) + shifted(logits, labels)],
}


@pytest.mark.parametrize(("reason", "loss"), [(reason, loss) for reason, row in NEAR_MISSES.items() for loss in row])
def test_near_misses(reason, loss):
    remark, _, _ = check_graph(block(loss=loss), *inputs(), kernels="torch")
    assert "declined" in remark and reason in remark


@pytest.mark.parametrize(
    "classes", [lambda x: x[:, : len(x)], lambda x: x[:, :1].expand(-1, 2**24 + 1)], ids=["dynamic", "too many"]
)
def test_a_number_of_classes_that_no_kernel_takes(classes):
    model = Block(lambda m, x, labels: F.cross_entropy(classes(head(m, x)), labels), **SHAPES)
    fxfuse.optimize(model, **STRICT | {"kernels": "torch"})(torch.randn(2, WIDTH), torch.tensor([0, 1]))
    assert "must be fixed, and at most 16,777,216" in said(fxfuse.report(model).remarks)


def test_a_second_head_keeps_its_own_launch():
    def function(m, x, labels):
        return flat(head(m, x), labels), flat(x @ m.transposed, labels), F.linear(x, m.down)

    remark, _, _ = check_graph(Block(function, **SHAPES), *inputs(), kernels="torch")
    assert remark.count("no logits are kept") == 2


def test_a_later_linear_saves_another_result_of_the_head():
    def function(m, x, labels):
        y = F.linear(x, m.w)
        return F.silu(y).mean() + F.linear(F.gelu(y), m.transposed).mean() + flat(y.tanh(), labels)

    assert check_graph(Block(function, **SHAPES), *inputs(), kernels="torch")[0].startswith("fused")


@pytest.mark.oldest
@pytest.mark.parametrize(
    ("dtype", "autocast", "returns"),
    [(BF16, None, True), swept(BF16, None, False), swept(torch.float16, None, False), (torch.float32, BF16, False)],
    ids=str,
)
def test_half_precision(dtype, autocast, returns):
    step = check_step(block(HEADS["a soft cap"], shifted, returns).to(dtype), *inputs(dtype), autocast=autocast)
    assert said(step.remarks).startswith("fused") and not step.heavy


@pytest.mark.parametrize("label", [CLASSES, -1])
@pytest.mark.parametrize("compiler", ["eager", swept("inductor")])
def test_a_label_out_of_bounds_raises(label, compiler):
    x, labels = inputs()
    labels[1, 1] = label
    with pytest.raises(RuntimeError, match="out of bounds"):
        fxfuse.optimize(block(), kernels="torch", compiler=compiler, strict=True)(x, labels)


@pytest.mark.parametrize("compiler", ["eager", swept("inductor")])
def test_the_caller_may_write_to_the_logits_before_backward(compiler):
    stock, (x, labels) = block(), inputs()
    gradients = []
    for model in (stock, fxfuse.optimize(copy.deepcopy(stock), **STRICT | {"compiler": compiler})):
        loss, logits = model(x, labels)
        assert model is stock or logits.grad_fn.name() == "FusedOpBackward"  # so their unused gradient is no tensor
        logits.detach().mul_(3.0)
        gradients.append([torch.autograd.grad(loss, [x, model.w])])
        loss, logits = model(x, labels)
        logits.detach().numpy()[..., 0] = 9.0  # which no version counter sees
        gradients[-1].append(torch.autograd.grad(loss, [x, model.w]))
    assert_same(*gradients)


@pytest.mark.sweep
def test_the_caller_may_write_to_the_logits_of_a_graph_that_stays_whole(monkeypatch):
    monkeypatch.setattr("fxfuse.private.dynamo.needs_whole_graph", lambda _: True)
    stock, (x, labels) = block(), inputs()
    gradients = []
    for model in (stock, fxfuse.optimize(copy.deepcopy(stock), **STRICT | {"compiler": "inductor"})):
        loss, logits = model(x, labels)
        assert model is stock or logits.grad_fn.name() == "CompiledFunctionBackward"
        logits.detach().mul_(3.0)
        gradients.append(torch.autograd.grad(loss, [x, model.w]))
    assert_same(*gradients)


@pytest.mark.sweep
@pytest.mark.parametrize("returns", [True, False])
def test_inside_a_checkpoint_inductor_traces_the_chunks(returns):
    inner = block(HEADS["a soft cap"], shifted, returns).function
    model = Block(lambda m, *given: torch.utils.checkpoint.checkpoint(inner, m, *given, use_reentrant=False), **SHAPES)
    assert said(check_step(model, *inputs(), options={"compiler": "inductor"}).remarks).startswith("fused")


@pytest.mark.sweep
def test_a_graph_that_stays_whole_saves_no_chunk(monkeypatch):
    monkeypatch.setattr("fxfuse.private.dynamo.needs_whole_graph", lambda _: True)
    model, given, shapes = block(returns=False), inputs(), []
    check_step(model, *given, options={"compiler": "inductor"})
    with torch.autograd.graph.saved_tensors_hooks(lambda t: shapes.append(t.shape) or t, lambda t: t):
        model(*given)
    assert (BATCH, TOKENS, WIDTH) in shapes and all(shape.numel() != BATCH * TOKENS * CHUNK for shape in shapes)


@pytest.mark.sweep
@pytest.mark.parametrize("frozen", [False, True])
def test_other_sizes_and_a_second_backward_pass(frozen):
    stock = block(loss=lambda *a: shifted(*a, reduction="sum"), returns=False).requires_grad_(not frozen)
    model = fxfuse.optimize(copy.deepcopy(stock), **STRICT | {"compiler": "inductor"})
    for sizes in ((2, 5), (3, 9), (1, 4), (0, 4)):
        x, labels = torch.randn(*sizes, WIDTH, requires_grad=True), torch.randint(CLASSES, sizes)
        losses = [each(x, labels) for each in (model, stock)]
        assert_same(*losses)
        for _ in range(2):
            assert_same(*(torch.autograd.grad(loss * 3, x, retain_graph=True) for loss in losses))


@pytest.mark.sweep
@pytest.mark.parametrize("is_large", [True, False])
def test_a_large_tied_embedding_keeps_torchs_backward_pass(monkeypatch, is_large):
    monkeypatch.setattr("fxfuse.passes.pieces._LARGE_TABLE", CLASSES * WIDTH + (not is_large))
    model = Block(lambda m, ids: flat(head(m, F.embedding(ids, m.w).sin()), ids), **SHAPES).to(BF16)
    tokens = torch.randint(CLASSES, (BATCH, TOKENS))
    check_step(model, tokens, options={"compiler": "inductor", "kernels": "torch"})
    with torch.profiler.profile() as trace:
        model(tokens).backward()
    assert any(event.name == "aten::embedding_dense_backward" for event in trace.events()) == is_large


class Largest(TorchDispatchMode):
    """The most rows that any tensor with a column for each class has had."""

    rows = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        for tensor in result if isinstance(result, list | tuple) else [result]:
            if isinstance(tensor, torch.Tensor) and tensor.shape[-1:] == (CLASSES,):
                self.rows = max(self.rows, tensor.shape[:-1].numel())
        return result


def test_no_tensor_holds_the_dropped_logits():
    model, (x, labels) = block(), inputs()

    def function(w, b, x, labels):
        return flat(logits := F.linear(x, w, b), labels), logits

    gm, remarks = fused(function, [model.w, model.b], (x, labels), trains=True, keep_logits=False)
    with Largest() as largest:
        loss, logits = gm(model.w, model.b, x, labels)
        loss.backward()
    assert (logits, largest.rows) == (None, 1) and "no logits are kept" in said(remarks)


class TestKeepLogits:
    def test_the_report_says_what_it_would_save(self):
        model = fxfuse.optimize(block(), **STRICT | {"kernels": "torch"})
        model(*inputs())
        assert "keep_logits=False would save the 1.5 kB" in said(fxfuse.report(model).remarks)

    def test_a_call_without_gradients_returns_them(self):
        model, given = fxfuse.optimize(block(), **STRICT | {"kernels": "torch", "keep_logits": False}), inputs()
        assert model(*given)[1] is None
        with torch.no_grad():
            assert model(*given)[1].shape == (BATCH, TOKENS, CLASSES)

    def test_logits_that_the_model_reads_are_kept(self):
        model = block(loss=lambda logits, labels: flat(logits, labels) + logits.logsumexp(-1).square().mean())
        assert "another op reads them" in check_graph(model, *inputs(), keep_logits=False)[0]

    def test_a_formula_of_the_logits_is_still_returned(self):
        model = Block(lambda m, x, labels: (flat(y := head(m, x), labels), y.sigmoid()), **SHAPES)
        assert "another op reads them" in check_graph(model, *inputs(), keep_logits=False, kernels="torch")[0]

    def test_they_are_kept_before_a_graph_break(self):
        def function(m, x, labels):
            loss = flat(logits := head(m, x), labels)
            torch._dynamo.graph_break()
            return loss + logits.mean()

        step = check_step(Block(function, **SHAPES), *inputs(), options={"keep_logits": False, "kernels": "torch"})
        assert "the logits are kept, since a graph break follows" in said(step.remarks)

    def test_they_are_dropped_after_a_graph_break(self):
        def function(m, x, labels):
            x = x * m.gain
            torch._dynamo.graph_break()
            return flat(logits := head(m, x), labels), logits

        model = fxfuse.optimize(Block(function, **SHAPES), **STRICT | {"kernels": "torch", "keep_logits": False})
        assert model(*inputs())[1] is None and "declined" not in said(fxfuse.report(model).remarks)
