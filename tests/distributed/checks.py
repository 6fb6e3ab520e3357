"""Holds a sharded model against the whole one, on a rank."""

import torch

from fxfuse.runtime.accuracy import relative_error
from fxfuse.sharding.state import split_of
from tests.support import STRICT, assert_same

# Triton's interpreter is slow, so only the tests that are about the kernels use it.
ON_TORCH = STRICT | {"kernels": "torch"}


def assert_same_outputs(actual, expected):
    """But for the cache, of which a rank has its own heads."""
    if isinstance(expected, dict):
        actual, expected = ({k: v for k, v in each.items() if torch.is_tensor(v)} for each in (actual, expected))
    assert_same(actual, expected)


def own_part(model, name, whole, mesh):
    split = split_of(model, name)
    return whole if split is None else split.take(whole, mesh.get_local_rank())


def assert_same_gradients(model, whole, part=lambda name, gradient: gradient):
    theirs = {name: parameter.grad for name, parameter in whole.named_parameters()}
    largest = max(gradient.norm() for gradient in theirs.values() if gradient is not None)
    for name, parameter in model.named_parameters():
        assert (parameter.grad is None) == (theirs[name] is None), name
        if parameter.grad is not None:
            actual, expected = (
                getattr(parameter.grad, "full_tensor", lambda p=parameter: p.grad)(),
                part(name, theirs[name]),
            )
            # The gradient of a key's bias is zero but for rounding.
            is_noise = max(actual.norm(), expected.norm()) < 1e-6 * largest
            assert is_noise or relative_error(actual, expected) <= 1e-4, name


def loss_of(output):
    tensor = output if torch.is_tensor(output) else output[0]
    return (tensor * torch.linspace(-1, 2, tensor.numel()).view(tensor.shape).sin()).sum()


def share_of_layers(model, whole):
    """Of the weights of the numbered modules."""

    def count(module):
        return sum(p.numel() for name, p in module.named_parameters() if any(map(str.isdigit, name.split("."))))

    return count(model) / count(whole)
