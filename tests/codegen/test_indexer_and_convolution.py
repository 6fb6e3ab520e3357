"""The indexer's and the convolution's kernels with the GPU's tiles, and compiled at their real sizes."""

import pytest
import torch

from fxfuse.codegen.convolution.spec import ConvolutionSpec, Result
from fxfuse.codegen.indexer.spec import IndexerSpec
from fxfuse.ir.expr import apply
from fxfuse.runtime.offline import TARGETS
from tests.codegen.real_kernels import Kernel
from tests.codegen.specs import V0, V1
from tests.codegen.test_skeletons import BF16, EVERY_TILE, F32, check, randn
from tests.codegen.test_variants import faults

pytestmark = pytest.mark.oldest


def indexer(make, dtype, queries, keys, heads, size):
    q, k = make(2, queries, heads, size, dtype=dtype), make(2, keys, size, dtype=dtype).mT
    return IndexerSpec(dtype, apply("maximum", V0 * 0.3, 0.0), F32), (q, k, make(2, queries, 1, heads, dtype=F32))


def convolution(make, dtype, tokens, channels, groups=None):
    x = make(2, tokens + 3, channels, dtype=dtype).mT
    shapes = [(groups, channels // groups, 4), (2, tokens, groups, 1, 4)] if groups else [(channels, 1, 4)]
    others = [make(*shape, dtype=dtype) for shape in (*shapes, (channels,), (2, tokens, channels))]
    results = Result(V0 * apply("sigmoid", V0), dtype, (0, 2, 1)), Result(V0 + V1, dtype, (0, 1, 2))
    return ConvolutionSpec((-1, 1, 3, 5), -3, len(shapes), groups, True, True, (dtype,), results), (x, *others)


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_every_tile_of_an_indexer(dtype):
    check(*indexer(randn, dtype, 3, 70, 5, 24), EVERY_TILE)


@pytest.mark.sweep
def test_more_queries_than_one_program_takes():
    check(*indexer(randn, BF16, 37, 150, 17, 24), EVERY_TILE)


@pytest.mark.parametrize("groups", [None, 3])
def test_every_tile_of_a_convolution(groups):
    check(*convolution(randn, BF16, 37, 75, groups), EVERY_TILE)


@pytest.mark.sweep
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_the_default_tiles_fit(dtype, target):
    def empty(*shape, dtype):
        return torch.empty(shape, dtype=dtype, device="meta")

    calls = [indexer(empty, dtype, queries, 8192, 64, 128) for queries in (1, 4096)]
    calls += [convolution(empty, dtype, tokens, 8192, groups) for tokens, groups in ((1, None), (4096, None), (512, 8))]
    assert list(faults([Kernel(*call) for call in calls], target)) == []
