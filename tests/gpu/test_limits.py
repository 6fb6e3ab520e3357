"""Kernels at the sizes that only a GPU holds, and on a GPU that is not the current one."""

import pytest
import torch

import fxfuse
from fxfuse.runtime.schedules import launches
from testbed import models
from tests import large_calls
from tests.gpu.support import CUDA, REAL, cases, generated, slow_when_simulated
from tests.support import STRICT, assert_same

pytestmark = pytest.mark.gpu
each_skeleton = pytest.mark.parametrize("skeleton", cases(always=["row"], slow=large_calls.SKELETONS[1:]))


@each_skeleton
def test_offsets_past_two_to_the_31(skeleton):
    assert large_calls.error_at_far_offsets(skeleton, CUDA) <= large_calls.TOLERANCE


@each_skeleton
def test_many_blocks(skeleton):
    """The interpreter would take an hour for what a real GPU gets: more blocks than a grid's second axis holds."""
    tensors = large_calls.many_blocks(skeleton, CUDA, large_calls.MAX_BLOCKS + 9 if REAL else 2)
    assert large_calls.error_of(skeleton, tensors) <= large_calls.TOLERANCE


@slow_when_simulated
def test_a_model_on_the_last_gpu_while_the_first_is_current():
    model = models.build("gpt2", layers=1).to(torch.device("cuda", torch.cuda.device_count() - 1))
    inputs = models.padded_batch(model)
    expected = model(**inputs)
    with launches() as seen:
        assert_same(fxfuse.optimize(model, **STRICT)(**inputs), expected)
    assert generated(seen, "triton")
