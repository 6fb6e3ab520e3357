"""Triton code that the experts' kernel shares with the kernel that sorts its pairs."""

import triton
import triton.language as tl


@triton.jit
def expert_of(ids, pairs, inside, EXPERTS: tl.constexpr):
    """Returns the pairs' experts as int64, with EXPERTS for a pair that selects none or is not `inside`."""
    expert = tl.load(ids.pointer + pairs.to(tl.int64) * ids.stride, inside, -1).to(tl.int64)
    return tl.where((expert >= 0) & (expert < EXPERTS), expert, EXPERTS)
