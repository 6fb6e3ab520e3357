"""A norm's result and an activation are recomputed in the backward pass, and not saved."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import fxfuse
from tests.support import STRICT, Block, swept
from tests.training.support import check_step, leaves

ROWS, WIDTH, INNER = 7, 16, 40
SHAPES = {"gain": (WIDTH,), "shift": (WIDTH,), "gate": (INNER, WIDTH), "up": (INNER, WIDTH), "down": (WIDTH, INNER)}


def gated(m, x):
    normed = F.rms_norm(x, (WIDTH,), m.gain)
    return x + F.linear(F.silu(F.linear(normed, m.gate)) * F.linear(normed, m.up), m.down)


def after_a_sum(m, x):
    normed = F.layer_norm(x + x.cumsum(1), (WIDTH,), m.gain, m.shift)
    return normed + F.linear(F.dropout(F.gelu(F.linear(normed, m.up)), 0.3), m.down)


def returned(m, x):
    hidden = F.gelu(F.linear(x, m.up))
    return F.linear(hidden, m.down), hidden


def written(m, x):
    hidden = F.gelu(F.linear(x, m.up))
    hidden[..., 0] = 1.0
    return F.linear(hidden, m.down)


def saved(model, x, **options):
    """The columns of the float activations that one call saves, each storage counted once."""
    fxfuse.optimize(model, **STRICT | options)(x)
    found = {}

    def pack(tensor):
        if tensor.is_floating_point() and (storage := tensor.untyped_storage()).nbytes() % (4 * 2 * ROWS) == 0:
            found[storage.data_ptr()] = storage.nbytes() // (4 * 2 * ROWS)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        _alive = model(x)
    return sorted(found.values())


@pytest.mark.oldest
@pytest.mark.parametrize(
    ("function", "compiler", "expected"),
    [
        (gated, "eager", [WIDTH, INNER, INNER]),
        swept(gated, "inductor", [WIDTH, INNER, INNER]),
        swept(after_a_sum, "eager", [WIDTH, WIDTH, INNER]),
        swept(after_a_sum, "inductor", [WIDTH, WIDTH, INNER]),
        swept(returned, "eager", [WIDTH, INNER, INNER]),
    ],
)
def test_only_the_inputs_of_norms_and_activations_are_saved(function, compiler, expected):
    model, (x,) = Block(function, **SHAPES), leaves((2, ROWS, WIDTH))
    check_step(model, x, options={"compiler": compiler})
    assert saved(model, x, compiler=compiler) == expected


@pytest.mark.sweep
def test_it_can_be_disabled():
    assert saved(Block(gated, **SHAPES), *leaves((2, ROWS, WIDTH)), disable="recompute") == [WIDTH] * 2 + [INNER] * 3


def test_a_written_activation_is_saved():
    check_step(Block(written, **SHAPES), *leaves((2, ROWS, WIDTH)))


@pytest.mark.sweep
def test_a_checkpoint_recomputes_nothing_twice():
    model = Block(lambda m, x: checkpoint(gated, m, x, use_reentrant=False), **SHAPES)
    inputs = leaves((2, ROWS, WIDTH))
    assert check_step(model, *inputs).backward == check_step(model, *inputs, options={"disable": "recompute"}).backward


@pytest.mark.sweep
@pytest.mark.parametrize(("dtype", "autocast"), [(torch.bfloat16, None), (torch.float32, torch.float16)], ids=str)
def test_half_precision(dtype, autocast):
    check_step(Block(gated, **SHAPES).to(dtype), *leaves((2, ROWS, WIDTH), dtype=dtype), autocast=autocast)
