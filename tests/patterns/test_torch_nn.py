"""The attention and transformer modules of `torch.nn`, most of which run as one op at inference."""

import pytest
import torch
from torch import nn

import fxfuse
from testbed.models import randomise
from tests.support import STRICT, Block, assert_same, check, observe

N = 8
CAUSAL = torch.ones(N, N, dtype=torch.bool).triu(1)
RIGHT = torch.arange(N) >= torch.tensor([[N], [5], [1]])


def encoder(*, nested=False, norm=None, **settings):
    layer = nn.TransformerEncoderLayer(N, 2, N, **{"batch_first": True} | settings)
    return randomise(nn.TransformerEncoder(layer, 2, norm, enable_nested_tensor=nested)).eval()


@pytest.mark.parametrize(
    ("settings", "masks"),
    [
        pytest.param({}, {}, marks=pytest.mark.oldest),
        (
            {"norm_first": True, "activation": "gelu"},
            {"mask": CAUSAL, "src_key_padding_mask": RIGHT, "is_causal": True},
        ),
        ({}, {"src_key_padding_mask": RIGHT.flip(1)}),
        ({}, {"mask": torch.rand(N, N).mul(CAUSAL), "is_causal": False}),  # which the one op reads as booleans
    ],
)
def test_an_encoder(settings, masks):
    ran = check(encoder(**settings), torch.randn(3, N, N), **masks)
    assert (ran.kernels, ran.heavy) == ({"attention": 2, "matmul": 8, "row": 4}, {})
    assert not {"gelu", "relu", "_transformer_encoder_layer_fwd"} & set(ran.torch_ops)


@pytest.mark.oldest
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("inside", [False, True])
def test_an_encoder_gives_zeros_for_the_padding_that_it_drops(inside):
    stack, x = encoder(nested=True), torch.randn(3, N, N)
    model = Wrapped(stack) if inside else stack
    expected = [observe(model, x, None, padding).output for padding in (RIGHT, RIGHT.flip(1))]
    assert not expected[0][RIGHT].any()
    assert expected[1].all()
    assert_same(check(model, x, None, RIGHT).output, expected[0])
    ran = observe(model, x, None, RIGHT.flip(1))
    assert_same(ran.output, expected[1])
    assert ran.kernels["attention"] == 2


@pytest.mark.parametrize(("masks", "warns"), [((None, RIGHT), True), ((CAUSAL, None, False), False), ((), False)])
def test_the_backend_warns_that_it_keeps_an_encoders_padding(recwarn, masks, warns):
    compiled = torch.compile(encoder(nested=True), backend="fxfuse", options=STRICT)
    assert observe(compiled, torch.randn(3, N, N), *masks).kernels["attention"] == 2
    assert any("returns zeros at right-padded positions" in str(each.message) for each in recwarn) == warns


def test_an_encoder_drops_nothing_for_a_mask_that_is_not_padding():
    ran = check(encoder(nested=True), torch.randn(N, N, N), CAUSAL, is_causal=False)
    assert (bool(ran.output.all()), ran.kernels["attention"]) == (True, 2)


def test_a_layer_that_is_called_by_itself_keeps_its_padding():
    model = Block(lambda m, x, padding: m.stack.layers[-1](x, None, padding))
    model.stack = encoder(nested=True)
    ran = check(model, torch.randn(3, N, N), RIGHT)
    assert (bool(ran.output.all()), ran.kernels["attention"]) == (True, 1)


class Wrapped(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *inputs):
        return self.inner(*inputs)


@pytest.mark.parametrize(("batch_first", "norm_first"), [(True, True), (False, False)])
def test_a_decoder(batch_first, norm_first):
    layer = nn.TransformerDecoderLayer(N, 2, N, batch_first=batch_first, norm_first=norm_first)
    x, memory = (torch.randn((3, N, N) if batch_first else (N, 3, N)) for _ in range(2))
    model = randomise(nn.TransformerDecoder(layer, 1)).eval()
    ran = check(model, x, memory, CAUSAL, memory_key_padding_mask=RIGHT, tgt_is_causal=True)
    assert (ran.kernels, ran.heavy) == ({"attention": 2, "matmul": 7, "row": 3}, {})
    assert not {"add", "relu"} & set(ran.torch_ops)


class Attends(nn.Module):
    def __init__(self, call, **settings):
        super().__init__()
        self.attention, self.call = randomise(nn.MultiheadAttention(N, 2, batch_first=True, **settings)), call

    def forward(self, x, y):
        return x + self.attention(x, *self.call(x, y))[0]


@pytest.mark.parametrize(
    ("call", "settings", "matmuls"),
    [
        (lambda x, y: (x, x), {}, 2),
        (lambda x, y: (x, x, RIGHT, True, CAUSAL), {}, 2),
        (lambda x, y: (y, y, RIGHT, False), {"bias": False}, 3),
        (lambda x, y: (z := y[..., :4], z), {"kdim": 4, "vdim": 4, "add_bias_kv": True, "add_zero_attn": True}, 3),
    ],
)
def test_multihead_attention(call, settings, matmuls):
    ran = check(Attends(call, **settings).eval(), torch.randn(3, N, N), torch.randn(3, N, N))
    assert (ran.kernels, ran.heavy) == ({"attention": 1, "matmul": matmuls}, {})


def test_the_one_op_of_multihead_attention_is_opened():
    attention, x = randomise(nn.MultiheadAttention(N, 2, batch_first=True)), torch.randn(3, N, N)
    weights = [weight.detach() for weight in attention.parameters()]

    def function(x, padding, *weights):
        return torch._native_multi_head_attention(x, x, x, N, 2, *weights, padding, False, True, 1)[0]

    ran = observe(
        fxfuse.rewrite(torch.fx.symbolic_trace(Flat(function)), (x, RIGHT, *weights), kernels="triton", strict=True),
        x,
        RIGHT,
        *weights,
    )
    assert_same(ran.output, function(x, RIGHT, *weights))
    assert ran.kernels == {"attention": 1, "matmul": 2}


class Flat(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, padding, a, b, c, d):
        return self.function(x, padding, a, b, c, d)
