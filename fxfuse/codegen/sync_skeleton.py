"""Triton code that orders a kernel against the one before it, and its programs against each other.

`GPU` is the compute capability, such as 90. It is 0 in the interpreter and on ROCm, which run no PTX.
"""

import triton
import triton.language as tl

# The upper 56 bits of a counter that is in use. They read as NaNs of a kind that no arithmetic produces.
COUNTING = tl.constexpr(0x7FA5FFB37FC9E700)


@triton.jit
def start_next_kernel(GPU: tl.constexpr):
    """Lets the next kernel start beside this one, if that is a dependent launch."""
    if GPU >= 90:
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def wait_for_earlier_kernels(GPU: tl.constexpr):
    """Every program must call this before it touches any tensor but its kernel's `early_reads`."""
    if GPU >= 90:
        tl.extra.cuda.gdc_wait()


@triton.jit
def prefetch(pointers, GPU: tl.constexpr):
    """Starts to bring these addresses into L2."""
    if GPU > 0:
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [pointers], tl.int32, False, 1)


@triton.jit
def peek(counter):
    """Returns what `is_last` needs to know of the counter. Call it early, so that nothing waits for the load."""
    return tl.load(counter, volatile=True)


@triton.jit
def is_last(counter, seen, count):
    """Returns true in the last of `count` programs to call it, which can then read what the others have stored.

    The counter is uninitialised memory, since zeroing it would cost a launch and sharing it would tie streams together.
    The first program to arrive replaces whatever it holds, and the last one leaves it unused again.
    """
    tl.debug_barrier()  # the release below must cover the stores of all threads
    unused = tl.where(seen >> 8 == COUNTING >> 8, 0, seen)
    tl.atomic_cas(counter, unused, tl.full((), COUNTING, tl.int64), sem="relaxed")
    last = tl.atomic_add(counter, 1, sem="acq_rel") == tl.cast(count - 1, tl.int64) + COUNTING
    tl.store(counter, 0, last)
    return last
