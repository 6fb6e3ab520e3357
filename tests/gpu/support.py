"""What differs between a real GPU and the simulator, and the assertions that the tests of both share."""

import copy
import gc
from collections import Counter

import pytest
import torch

import fxfuse
from fxfuse.runtime.accuracy import compare
from testbed import models
from testbed.settings import DTYPES, default_dtype
from tests import simgpu
from tests.support import assert_same

REAL = not simgpu.ACTIVE
CUDA = torch.device("cuda", 0)
WIDTH = 1024 if REAL else 16
MODELS = [
    (name, attention)
    for attention in ("sdpa", "eager")
    for name in ("llama", "gpt2", "bert", "clip", "gptj", "qwen3", "neox")
    if (name, attention) != ("gptj", "sdpa")
]

# In the default selection on a real GPU, and in the sweep on the simulator.
slow_when_simulated = pytest.mark.gpu if REAL else pytest.mark.sweep


def cases(always=(), slow=(), swept=(), exhaustive=()):
    """`slow` cases are `slow_when_simulated`. What is only in `exhaustive` runs only in a real GPU's sweep."""
    marks = dict.fromkeys(always, ()) | dict.fromkeys(slow, slow_when_simulated)
    marks |= {case: pytest.mark.sweep for case in (*swept, *(exhaustive if REAL else ())) if case not in marks}
    return [pytest.param(*(case if isinstance(case, tuple) else [case]), marks=mark) for case, mark in marks.items()]


def first_captures():
    """How often a graph of generated kernels is captured at first. From sm_90, two captures compare the launches."""
    return 3 if torch.cuda.get_device_capability() >= (9, 0) else 1


def build(name, dtype, attention=None, layers=2):
    """At its real width, or tiny and with one layer. Made in `dtype` from the start, as `from_pretrained` does."""
    with default_dtype(DTYPES[dtype]), CUDA:
        return models.build(name, tiny=not REAL, layers=layers if REAL else 1, attention=attention)


def batches(model):
    """Two padded batches of sizes that no tile divides, and that share their tiles."""
    return [models.padded_batch(model, *size) for size in (((3, 37), (2, 53)) if REAL else ((3, 9), (2, 13)))]


def stack():
    """Enough launches for a replay to pay, and one kernel to compile."""
    with CUDA:
        layers = [(torch.nn.LayerNorm(WIDTH), torch.nn.Linear(WIDTH, WIDTH), torch.nn.Tanh()) for _ in range(6)]
    return models.randomise(torch.nn.Sequential(*(part for layer in layers for part in layer)).eval())


def randn(*shape, **settings):
    return torch.randn(*shape, device=CUDA, **settings)


def rows(count):
    return randn(count, WIDTH)


def optimized(model, **options):
    return fxfuse.optimize(copy.deepcopy(model), **{"strict": True} | options)


def reserved():
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved()


def checked_error(actual, untouched, exact=None):
    """Asserts the tolerances of `fxfuse.runtime.accuracy`, and returns the largest error."""
    assert_same(actual, untouched, exact)
    return max(comparison.error for comparison in compare(actual, untouched, exact))


def generated(seen, kernels="auto"):
    """Asserts that generated kernels ran, and counts them. Under "auto" the vendor may win any matmul or attention."""
    counts = Counter(launch.spec.skeleton for launch in seen)
    assert counts, "no generated kernel ran"
    assert kernels != "triton" or counts.keys() >= {"matmul", "attention"}
    return dict(counts)


def setbacks(report):
    """Under `strict` too, a schedule that fails is only dropped."""
    lost = ("was dropped", "no memory to tune")
    return [r.reason for r in report.remarks if r.kind == "failed" or any(words in r.reason for words in lost)]
