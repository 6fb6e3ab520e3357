"""Random blocks against eager over two accumulated steps: results, gradients, and which of them share memory."""

import contextlib
import copy
import random
from dataclasses import dataclass

import pytest
import torch

import fxfuse
from fxfuse.runtime.accuracy import relative_error
from fxfuse.runtime.schedules import launches
from testbed.training import Stepped, wrong_gradients
from tests import random_programs
from tests.random_programs import SHAPE, N
from tests.support import STRICT, assert_same, swept

BLOCKS_IN_SWEEP, BLOCKS_IN_TEST, BLOCKS_UNDER_INDUCTOR = 2000, 20, 40


@dataclass
class Result:
    tensors: list  # the outputs of both steps, and the inputs after them
    gradients: dict
    sharing: list  # for each tensor and gradient, the first of them that has its memory
    need_gradients: list


def two_steps(model, seed, dtype=torch.float32):
    """One block in five runs under `no_grad`."""
    torch.manual_seed(seed)
    x, y = (torch.randn(SHAPE).to(dtype).requires_grad_(bool(torch.rand(()) < 0.7)) for _ in range(2))
    mask = (torch.rand(N, 1, N, N) > 0.3) | torch.eye(N, dtype=torch.bool)
    given, outputs = torch.randn(3, *SHAPE).to(dtype), []
    for _ in range(2):
        with torch.set_grad_enabled(seed % 5 > 0):
            results = model(x, y, mask)
        outputs += results
        pairs = [pair for pair in zip(results, given, strict=False) if pair[0].grad_fn]
        if pairs:
            torch.autograd.backward(*zip(*pairs, strict=True))
    gradients = {name: leaf.grad for name, leaf in [*model.named_parameters(), ("x", x), ("y", y)]}
    tensors = [*outputs, x, y, given]
    everything = [*tensors, *model.parameters(), *(each for each in gradients.values() if each is not None)]
    storages = [tensor.untyped_storage().data_ptr() for tensor in everything]
    return Result(
        [tensor.detach() for tensor in tensors],
        gradients,
        [storages.index(storage) for storage in storages],
        [tensor.requires_grad for tensor in tensors],
    )


def drawn(seed):
    """The first block of this seed that eager runs, and whose own rounding errors stay far inside the tolerance."""
    chance = random.Random(seed)
    while True:
        torch.manual_seed(chance.getrandbits(32))
        model = random_programs.block(text := random_programs.source(chance), chance)
        with contextlib.suppress(RuntimeError):
            expected = two_steps(copy.deepcopy(model), seed)
            if _is_well_conditioned(expected, two_steps(copy.deepcopy(model).double(), seed, torch.float64)):
                return text, model, expected


def _is_well_conditioned(single, double):
    pairs = zip(*([*each.tensors, *each.gradients.values()] for each in (single, double)), strict=True)
    return all(a is None or (a.isfinite().all() and relative_error(a, b) < 1e-5) for a, b in pairs)


def check_block(seed, compiler="eager"):
    """Returns whether anything was fused. Odd seeds run the generated kernels, and even ones their references."""
    text, model, expected = drawn(seed)
    print(f"seed {seed}:\n{text}")
    torch.compiler.reset()
    kernels = "triton" if seed % 2 else "torch"
    with launches() as launched:
        actual = two_steps(fxfuse.optimize(model, **STRICT | {"kernels": kernels, "compiler": compiler}), seed)
    assert_same(actual.tensors, expected.tensors)
    assert actual.need_gradients == expected.need_gradients
    if any(gradient is not None for gradient in (*expected.gradients.values(), *actual.gradients.values())):
        assert wrong_gradients(Stepped(None, actual.gradients), Stepped(None, expected.gradients)) == []
    assert actual.sharing == expected.sharing
    is_fused = any(remark.kind == "fused" for remark in fxfuse.report(model).remarks)
    assert bool(launched) == (is_fused and kernels == "triton")
    return is_fused


@pytest.mark.parametrize("first", [0, *map(swept, range(BLOCKS_IN_TEST, BLOCKS_IN_SWEEP, BLOCKS_IN_TEST))])
def test_a_random_block_trains_as_in_eager(first):
    fused = [check_block(seed) for seed in range(first, first + BLOCKS_IN_TEST)]
    assert sum(fused) >= BLOCKS_IN_TEST // 2  # in the others, no result depends on a linear


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(BLOCKS_UNDER_INDUCTOR))
def test_a_random_block_trains_as_in_eager_under_inductor(seed):
    check_block(seed, "inductor")
