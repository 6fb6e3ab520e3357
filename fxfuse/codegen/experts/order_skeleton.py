"""The kernel that sorts pairs by expert. Each program finds one expert's pairs, so none depends on another."""

import triton
import triton.language as tl

from fxfuse.codegen.experts.shared_skeleton import expert_of
from fxfuse.codegen.sync_skeleton import start_next_kernel, wait_for_earlier_kernels


@triton.jit(do_not_specialize=["M"])
def order(ids, pairs, ends, M, EXPERTS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, GPU: tl.constexpr):
    start_next_kernel(GPU)
    wait_for_earlier_kernels(GPU)
    own, before = tl.program_id(0), tl.zeros((BLOCK_N,), tl.int32)
    for first in range(0, M, BLOCK_N):
        places = first + tl.arange(0, BLOCK_N)
        before += (expert_of(ids, places, places < M, EXPERTS) < own).to(tl.int32)
    end = tl.sum(before)
    for first in range(0, M, BLOCK_N):
        places = first + tl.arange(0, BLOCK_N)
        is_own = ((expert_of(ids, places, places < M, EXPERTS) == own) & (places < M)).to(tl.int32)
        tl.store(pairs + end + tl.cumsum(is_own, 0) - 1, places, is_own != 0)
        end += tl.sum(is_own)
    tl.store(ends + own, end)
