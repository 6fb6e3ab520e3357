"""What a capture keeps out while it lasts, and what it leaves behind."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fxfuse.runtime.cuda_graphs.capture import DEVICE_LOCK
from fxfuse.runtime.cuda_graphs.cuda import recorder_for
from tests.gpu.support import CUDA, randn, reserved

pytestmark = pytest.mark.gpu


def test_a_capture_keeps_out_collections_and_the_tuner_but_not_sampling():
    recorder = recorder_for(CUDA)
    torch.manual_seed(0)
    expected, x = randn(4), torch.ones(4, device=CUDA)
    torch.manual_seed(0)

    def function(x):
        with ThreadPoolExecutor(1) as other:
            could_tune, drawn = other.submit(DEVICE_LOCK.acquire, blocking=False), other.submit(randn, 4)
        return x + 1, drawn.result(), could_tune.result(), recorder.stream(), gc.isenabled()

    replay, (output, drawn, *state) = recorder.pool().capture(function, [x])
    assert (state, gc.isenabled(), drawn.tolist()) == ([False, None, False], True, expected.tolist())
    x.add_(1)
    replay()
    assert output.tolist() == [3] * 4


def test_another_thread_samples_just_before_and_just_after_a_capture_begins(monkeypatch):
    torch.manual_seed(0)
    expected, drawn, begin = [randn(4).tolist() for _ in range(3)], [], torch.cuda.CUDAGraph.capture_begin
    torch.manual_seed(0)

    def interrupted(*args):
        with ThreadPoolExecutor(1) as other:
            drawn.append(other.submit(randn, 4).result())
            begin(*args)
            drawn.append(other.submit(randn, 4).result())

    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_begin", interrupted)
    recorder_for(CUDA).pool().capture(lambda x: x + 1, [torch.ones(4, device=CUDA)])
    assert [each.tolist() for each in (*drawn, randn(4))] == expected


def test_graphs_share_a_pool_only_on_one_stream():
    x, pools, addresses = randn(4), [], []
    for stream in (None, None, torch.cuda.Stream()):
        with torch.cuda.stream(stream):
            pools.append(recorder_for(CUDA).pool())
            addresses.append(pools[-1].capture(lambda: (x + 1).data_ptr(), [])[1])
    assert addresses[0] == addresses[1] != addresses[2]
    assert recorder_for(torch.device("cpu")) is None


@pytest.mark.parametrize(
    ("error", "invalidates"),
    [(torch.OutOfMemoryError, False), (KeyboardInterrupt, False), (ValueError, True), (None, True)],
)
def test_a_failed_capture_raises_its_first_error_and_leaves_nothing_behind(error, invalidates):
    def function(x):
        x.sin()
        if invalidates:
            with pytest.raises(RuntimeError, match="captur"):
                torch.cuda.current_stream().synchronize()
        if error:
            raise error

    pool, stream, x = recorder_for(CUDA).pool(), torch.cuda.current_stream(), torch.ones(4, device=CUDA)
    with pytest.raises(error or RuntimeError):
        pool.capture(function, [x])
    assert (torch.cuda.current_stream(), torch.cuda.is_current_stream_capturing()) == (stream, False)
    assert gc.isenabled()
    before = reserved()
    randn(1 << 23)
    assert reserved() <= before
    replay, output = pool.capture(lambda x: x + 1, [x])
    replay()
    assert output.tolist() == [2] * 4
