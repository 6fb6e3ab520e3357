"""The vendor schedule with grouped heads. A mask together with `enable_gqa` can drop SDPA to its math backend."""

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from fxfuse.codegen.kernel import reference
from fxfuse.codegen.row.spec import Operand
from tests.codegen import specs
from tests.support import assert_same

KEYS = 4  # as many as the heads, the key heads and the groups, so that a wrong axis still broadcasts
# The leading axes of q, of k and v, and of the mask.
AXES = {
    "four axes": ((4, 16), (4, 4), (4, 1)),
    "a mask for each head": ((4, 16), (4, 4), (4, 16)),
    "a mask for all rows": ((4, 16), (4, 4), (1, 1)),
    "a mask of two axes": ((4, 16), (4, 4), ()),
    "a mask of three axes": ((4, 16), (4, 4), (16,)),
    "three axes": ((16,), (4,), (1,)),
    "three axes, and a mask of two": ((16,), (4,), ()),
    "keys for all rows": ((4, 16), (1, 4), (4, 1)),
    "keys of three axes": ((4, 16), (4,), (4, 1)),
    "one key head": ((4, 16), (4, 1), (4, 1)),
}


class Calls(TorchFunctionMode):
    """For each call of SDPA: whether it had a mask, its `enable_gqa`, and the heads of its keys."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is F.scaled_dot_product_attention:
            self.seen.append((args[3] is not None, kwargs.get("enable_gqa", False), args[1].shape[-3]))
        return function(*args, **kwargs)


def run(spec, *tensors):
    with Calls() as calls:
        results = reference(spec, tensors)
    assert_same(results, reference(spec, tensors, exact=True))
    return calls.seen


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
@pytest.mark.parametrize("queries", [1, 4])
@pytest.mark.parametrize("name", AXES)
def test_a_mask_never_comes_with_enable_gqa(name, queries, dtype):
    of_q, of_k, of_mask = AXES[name]
    q, (k, v), mask = (
        torch.randn(*of_q, queries, 4),
        torch.randn(2, *of_k, KEYS, 4),
        torch.randn(*of_mask, queries, KEYS),
    )
    spec = specs.attention(torch.float32, Operand(dtype), zero_if_all_masked=True)
    seen = run(spec, q, k, v, mask > 0 if dtype == torch.bool else mask)
    reads_keys_once = queries == 1 and 16 not in of_mask
    assert seen == [(True, False, of_k[-1] if reads_keys_once else 16)]


@pytest.mark.parametrize("causal", [False, True])
def test_without_a_mask_the_keys_are_not_copied(causal):
    spec = specs.attention(torch.float32, zero_if_all_masked=True, causal=causal)
    assert run(spec, torch.randn(4, 16, 4, 4), *torch.randn(2, 4, 4, KEYS, 4)) == [(False, True, 4)]
