"""A simulated H100, for code that needs `torch.cuda` on a machine with no GPU. See docs/internals/testing.md.

`python -m tests.simgpu [--dry | --bare] ARGS...` runs `python ARGS...` on it.
"""

import contextlib
import ctypes
import functools
import os
from collections import Counter

# The launcher sets this for the program and its children. A dry run computes no floating-point value.
MODE_VARIABLE = "SIMGPU_MODE"
ACTIVE, DRY = MODE_VARIABLE in os.environ, os.environ.get(MODE_VARIABLE) in ("dry", "bare")
BARE = os.environ.get(MODE_VARIABLE) == "bare"
_COUNTS = ("torch", "cublas", "triton", "copies", "graphs", "in_graphs", "waits", "dependent")  # as in cuda.cpp


@functools.cache
def library():
    if not ACTIVE:
        raise RuntimeError("this process is not on the simulator; start it with `python -m tests.simgpu`")
    cuda = ctypes.CDLL("libcuda.so.1")
    cuda.simgpu_counts.restype = ctypes.POINTER(ctypes.c_long * len(_COUNTS))
    return cuda


@contextlib.contextmanager
def counted():
    """Yields a Counter that, once the block has ended, holds what it asked of the GPU.

    `torch`, `cublas` and `triton` are launches, `copies` includes memsets, and `waits` are the host's. `graphs` is the
    number of CUDA graphs replayed, and `in_graphs` the launches and copies inside them. `dependent` counts those of
    Triton's launches that were programmatic dependent launches, in a graph or not.
    """
    counts, asked = library().simgpu_counts().contents, Counter()
    before = list(counts)
    yield asked
    asked.update({name: now - then for name, now, then in zip(_COUNTS, counts, before, strict=True)})
