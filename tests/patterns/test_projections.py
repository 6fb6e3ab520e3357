import pytest
import torch
import torch.nn.functional as F

from fxfuse.codegen.arguments import tensors_in
from fxfuse.runtime import devices
from tests.support import Block, check

N = 8  # every axis, so that no wrong match is saved by a shape
WEIGHTS = {"a": (N, N), "b": (N, N), "c": (N, N), "bias": (N,), "packed": (2 * N, N)}


def packed_gate(m, x):
    gate, up = F.linear(x, m.packed).chunk(2, -1)
    return F.linear(F.silu(gate) * up, m.a)


def parallel(m, x):
    return F.linear(F.linear(x, m.a).tanh(), m.b) + F.linear(F.linear(x, m.b, m.bias).relu(), m.c) + x


def in_place(m, x):
    y = F.linear(x, m.a)
    y += m.bias
    return F.relu(y, inplace=True)


LAUNCHES = {
    "linear": (1, lambda m, x: F.linear(x, m.a, m.bias)),
    "weight stored [in, out]": (1, lambda m, x: torch.addmm(m.bias, x.view(-1, N), m.a).view(x.shape) + x),
    "matmul": (1, lambda m, x: x @ m.a + m.bias),
    "matmul, transposed": (1, lambda m, x: x @ m.a.t()),
    "einsum": (1, lambda m, x: torch.einsum("...i,oi->...o", x, m.a)),
    "vector": (1, lambda m, x: F.linear(x[0, 0], m.a).relu()),
    "strided input": (1, lambda m, x: F.linear(x.mT[0], m.a)),
    "siblings": (1, lambda m, x: (F.linear(x, m.a, m.bias), x @ m.b, F.linear(x, m.packed) * 0.5)),
    "a result used twice": (1, lambda m, x: (y := F.linear(x, m.a), y.sigmoid(), y > 0)),
    "mlp": (2, lambda m, x: x + F.linear(F.gelu(F.linear(x, m.a, m.bias)), m.b, m.bias)),
    "gated mlp": (2, lambda m, x: F.linear(F.silu(F.linear(x, m.a)) * F.linear(x, m.b), m.c)),
    "packed gate": (2, packed_gate),
    "parallel block": (2, parallel),
    "layer scale": (1, lambda m, x: x + m.bias * F.linear(x, m.a)),
    "in place": (1, in_place),
    "squared in place": (1, lambda m, x: F.linear(x, m.a).relu().pow_(2)),
    "a weight for each head": (
        2,
        lambda m, x: torch.einsum(
            "bshk,hkd->bsd",
            (torch.einsum("bsd,dhk->bshk", x, m.a.view(N, 2, 4)) + m.bias.view(2, 4)).tanh(),
            m.b.view(2, 4, N),
        ),
    ),
    "tensordot": (1, lambda m, x: torch.tensordot(x, m.a, dims=([2], [1])).relu()),
    "inner": (1, lambda m, x: torch.inner(x, m.a) + x),
    "broadcast and summed": (1, lambda m, x: (x[..., None, :] * m.a).sum(-1) + m.bias),
    "bmm": (1, lambda m, x: torch.bmm(x, m.a.expand(N, N, N)).sigmoid()),
    "addmm with a residual": (1, lambda m, x: torch.addmm(x[0], x[1], m.a)),
    "siblings on equal views": (1, lambda m, x: [F.linear(x.flatten(0, 1), w) for w in (m.a, m.b, m.c)]),
    "sliced gate": (2, lambda m, x: F.linear(F.silu((h := F.linear(x, m.packed))[..., :N]) * h[..., N:], m.a)),
    "interleaved gate": (1, lambda m, x: (h := F.linear(x, m.packed))[..., ::2].sigmoid() * h[..., 1::2]),
    "glu": (1, lambda m, x: F.glu(F.linear(x, m.packed))),
    "prelu": (1, lambda m, x: F.prelu(F.linear(x, m.a), m.bias[:1])),
    "activation after a view": (1, lambda m, x: (h := F.linear(x, m.a).view(N, N, 2, 4).transpose(1, 2)) * h.sigmoid()),
    "implicit einsum": (1, lambda m, x: torch.einsum("...i,oi", x, m.a)),
}


@pytest.mark.parametrize("name", LAUNCHES)
def test_linears_and_their_epilogues_leave_nothing_to_torch(name):
    count, function = LAUNCHES[name]
    ran = check(Block(function, **WEIGHTS), torch.randn(N, N, N))
    assert (ran.kernels, ran.work) == ({"matmul": count}, {})


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: (m.b @ F.gelu(m.a @ x.mT + m.bias[:, None])).mT,
        lambda m, x: F.conv1d(F.conv1d(x.mT, m.a[..., None], m.bias).relu(), m.b[..., None]).mT + x,
    ],
    ids=["weights on the left", "convolutions"],
)
def test_an_mlp_along_another_axis_copies_only_its_result_into_the_old_layout(function):
    ran = check(Block(function, **WEIGHTS), torch.randn(N, N, N))
    assert (ran.kernels, ran.work) == ({"matmul": 2}, {"clone": 1})


def test_mlps_and_projections_are_told_apart():
    def block(m, x):
        return F.linear(F.linear(F.linear(x, m.a) * 2, m.b).relu(), m.c)

    assert [remark.rule for remark in check(Block(block, **WEIGHTS), torch.randn(N, N)).remarks] == [
        "projection",
        "mlp",
        "mlp",
    ]


def test_the_kernel_reads_the_parameters_themselves(monkeypatch):
    model, seen = Block(LAUNCHES["siblings"][1], **WEIGHTS), set()
    launch = devices.Interpreter.launch

    def spy(self, source, call, tile):
        seen.update(tensor.data_ptr() for tensor in tensors_in(call.arguments))
        launch(self, source, call, tile)

    monkeypatch.setattr(devices.Interpreter, "launch", spy)
    check(model, torch.randn(N, N))
    assert seen >= {weight.data_ptr() for weight in (model.a, model.b, model.packed, model.bias)}


def test_a_narrowing_cast_in_the_epilogue_is_kept():
    ran = check(Block(lambda m, x: (F.linear(x, m.a).bfloat16() * 3).float() + x, **WEIGHTS), torch.randn(N, N))
    assert (ran.kernels, ran.work) == ({"matmul": 1}, {})


@pytest.mark.oldest
@pytest.mark.parametrize("inside", [False, True])
def test_autocast(inside):
    mlp = LAUNCHES["mlp"][1]
    model = Block(torch.autocast("cpu")(mlp) if inside else mlp, **WEIGHTS)
    x = torch.randn(N, N, N)
    with torch.autocast("cpu", enabled=not inside):
        if inside:  # the fp32 run must not be under autocast
            model.float = lambda: Block(lambda m, x: mlp(model, x))
        ran = check(model, x, half=True)
    assert (ran.kernels, ran.heavy) == ({"matmul": 2}, {})


def test_an_empty_batch():
    ran = check(Block(LAUNCHES["mlp"][1], **WEIGHTS), torch.randn(0, N))
    assert (ran.output.shape, ran.kernels) == ((0, N), {})


@pytest.mark.parametrize(
    ("reason", "function"),
    [
        ("float64", lambda m, x: F.linear(x.double(), m.a.double())),
        ("writes into an existing", lambda m, x: torch.matmul(x + 1, m.a, out=x).mul_(2)),
        ("left factor", lambda m, x: x @ x[None]),
        ("addmm scales", lambda m, x: torch.addmm(m.bias, x, m.a, alpha=2)),
        ("weight is a vector", lambda m, x: F.linear(x, m.bias)),
        ("bias is not one number", lambda m, x: F.linear(x, m.a, m.b)),
    ],
)
def test_what_no_kernel_takes_stays_and_says_why(reason, function):
    ran = check(Block(function, **WEIGHTS), torch.randn(N, N))
    assert not ran.kernels
    assert reason in ran.reasons("missed", "declined")


@pytest.mark.parametrize("is_written", [False, True])
def test_a_widened_weight_is_read_in_place_unless_its_copy_is_written(is_written):
    def function(m, x):
        weight = m.w.float()
        if is_written:
            weight[0] = 0
        return F.linear(x, weight)

    ran = check(Block(function, w=(4, 4)).bfloat16(), torch.randn(3, 4), half=False)
    assert (ran.kernels, "to" in ran.work) == ({"matmul": 1}, is_written)


@pytest.mark.parametrize("change", [torch.Tensor.t_, lambda x: x.unsqueeze_(0)])
def test_a_size_is_not_read_from_a_tensor_whose_shape_changes_in_place(change):
    def function(m, x, z):
        change(h := F.linear(x, m.w).flatten(0, 1))
        return (h * 2).reshape_as(z.flatten(0, 1))

    assert check(Block(function, w=(4, 4)), torch.randn(2, 3, 4), torch.randn(2, 3, 4)).kernels == {"matmul": 1}
