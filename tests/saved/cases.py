"""A tiny graph for each kind of op, and the ways in and out of a file."""

import io

import torch
import torch.nn.functional as F

import fxfuse
from fxfuse.ir.routed import ROUTED
from fxfuse.runtime.saved import ops
from tests.patterns.test_cache import by_index_copy
from tests.support import Block, assert_same, observe

OPTIONS = {"kernels": "triton", "strict": True}
AUTO = torch.export.Dim.AUTO


def layer(m, x, mask):
    q, k, v = F.linear(F.layer_norm(x, (16,)), m.qkv).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
    heads = F.scaled_dot_product_attention(q, k, v, mask[:, None, None]).transpose(1, 2).flatten(2)
    x = x + F.linear(heads, m.out, m.bias)
    return F.rms_norm(F.linear(F.gelu(F.linear(x, m.up)), m.down), (16,))


def _rotated(x, cos, sin):
    return x * cos + torch.cat([-x[..., 4:], x[..., :4]], -1) * sin


def _rotary(m, q, k, v, cos, sin):
    return F.scaled_dot_product_attention(_rotated(q, cos, sin), _rotated(k, cos, sin), v, is_causal=True)


def _joined(m, q, k, v, other, cos, sin):
    keys = _rotated(torch.cat([F.rms_norm(k, (8,), m.first), F.rms_norm(other, (8,), m.second)], 2), cos, sin)
    return F.scaled_dot_product_attention(q, keys, v)


def _documents(m, q, k, v, ids):
    return F.scaled_dot_product_attention(q, k, v, (ids[:, :, None] == ids[:, None])[:, None])


def _cache(m, q, k, v, values, positions):
    """The write joins the attention only if nothing else can share a cache's memory."""
    return by_index_copy(m, q.flip(0), k.flip(0), v.flip(0), m.keys, values, positions + 1)


def _experts(m, x):
    gates, ids = F.linear(x, m.router).softmax(-1).topk(2)
    hidden = F.silu(ROUTED(x, ids, m.up, None, None, True, x.dtype))
    return ROUTED(hidden, ids, m.down, None, gates, False, x.dtype)


def _adapted(m, x):
    return F.linear(x, m.w) + F.linear(F.linear(x, m.down), m.up) * 2.0


def _indexer(m, q, k, weights):
    return weights @ (q @ k.mT[:, None]).relu()


def _randn(*shapes):
    return [torch.randn(shape) for shape in shapes]


def layer_inputs(batch=2, length=5):
    return [torch.randn(batch, length, 16), torch.arange(length) < torch.arange(2, 2 + batch)[:, None]]


HEADS = (2, 2, 3, 8)
# Each gives a module and its inputs.
CASES = {
    "layer": lambda: (Block(layer, qkv=(48, 16), out=(16, 16), bias=(16,), up=(16, 16), down=(16, 16)), layer_inputs()),
    "rotary": lambda: (Block(_rotary), _randn(HEADS, HEADS, HEADS, (3, 8), (3, 8))),
    "joined": lambda: (
        Block(_joined, first=(8,), second=(8,)),
        _randn(HEADS, HEADS, (2, 2, 6, 8), HEADS, (6, 8), (6, 8)),
    ),
    "documents": lambda: (Block(_documents), [*_randn(HEADS, HEADS, HEADS), torch.tensor([[4, 4, 1], [2, 7, 2]])]),
    "cache": lambda: (
        Block(_cache, keys=(2, 2, 6, 4)).requires_grad_(False),
        [*_randn(*[(2, 2, 1, 4)] * 3, (2, 2, 6, 4)), torch.tensor([3])],
    ),
    "experts": lambda: (Block(_experts, router=(3, 8), up=(3, 4, 8), down=(3, 8, 4)), _randn((5, 8))),
    "adapter": lambda: (Block(_adapted, w=(16, 16), down=(2, 16), up=(16, 2)), _randn((3, 16))),
    "indexer": lambda: (Block(_indexer), _randn((2, 3, 2, 4), (2, 5, 4), (2, 3, 1, 2))),
}
KERNELS = {
    "layer": {"matmul": 4, "attention": 1, "row": 1},
    "rotary": {"heads": 1, "attention": 1},
    "joined": {"joined_heads": 1, "attention": 1},
    "documents": {"attention": 1},
    "cache": {"attention": 1},
    "experts": {"matmul": 1, "router": 1, "experts": 2},
    "adapter": {"low_rank": 1, "matmul": 1},
    "indexer": {"indexer": 1},
}


def exported(module, inputs, *, dynamic=False):
    """With `dynamic`, the first two axes of each input may vary."""
    shapes = torch.export.ShapesCollection()
    for tensor in inputs if dynamic else ():
        shapes[tensor] = {0: AUTO, 1: AUTO}
    return torch.export.export(module, tuple(inputs), dynamic_shapes=shapes if dynamic else None)


def rewritten(name, *, dynamic=False, **options):
    """Returns the module, its inputs and its rewrite."""
    module, inputs = CASES[name]()
    graph = exported(module, inputs, dynamic=dynamic).module()
    return module, inputs, fxfuse.rewrite(graph, inputs, **OPTIONS | options)


def through_archive(program):
    """As in a new process, the ops must parse their data again."""
    torch.export.save(program, file := io.BytesIO())
    ops._parsed.clear()
    return torch.export.load(io.BytesIO(file.getvalue()))


def through_pickle(module, **settings):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False, **settings)


def kernels_if_same(loaded, expected, inputs):
    """Asserts the same outputs and writes to the inputs, and returns the launches of `loaded`."""
    ours, theirs = ([tensor.clone() for tensor in inputs] for _ in range(2))
    ran = observe(loaded, *ours)
    with torch.no_grad():
        assert_same((ran.output, ours), (expected(*theirs), theirs))
    return ran.kernels


def assert_same_gradients(loaded, expected, inputs):
    ours, theirs = (
        dict(zip(named, torch.autograd.grad(each(*inputs).sin().sum(), list(named.values())), strict=True))
        for each, named in ((each, dict(sorted(each.named_parameters()))) for each in (loaded, expected))
    )
    assert_same(ours, theirs)
