<<<<<<< Updated upstream
"""The calls that a capture makes, against the real signatures of `torch.cuda`. What they do needs a GPU."""

import contextlib
import gc
import inspect
import itertools
import threading
from types import SimpleNamespace
=======
"""What a capture keeps out while it lasts, and what it leaves behind."""

import gc
from concurrent.futures import ThreadPoolExecutor
>>>>>>> Stashed changes

import pytest
import torch

<<<<<<< Updated upstream
from fxfuse.replay import cuda
from fxfuse.runtime import capture

pytestmark = pytest.mark.oldest
DEVICE = torch.device("cuda", 0)


class Simulated:
    def __init__(self, monkeypatch):
        self.device, self.stream, self.state = None, SimpleNamespace(cuda_stream=0), "the user's"
        self.capturing = self.invalidated = False
        self.begun, self.abandoned, numbers, real = [], [], itertools.count(1), torch.cuda.CUDAGraph
        methods = {"capture_begin": self._begin, "capture_end": self._end, "replay": lambda: None}
        fakes = {
            "device": lambda device: self._setting("device", device),
            "stream": lambda stream: self._setting("stream", stream),
            "Stream": lambda device, priority: SimpleNamespace(cuda_stream=next(numbers)),
            "graph_pool_handle": lambda: (0, next(numbers)),
            "current_stream": lambda: self.stream,
            "is_current_stream_capturing": lambda: self.capturing,
            "CUDAGraph": lambda: SimpleNamespace(
                **{name: _called_as(getattr(real, name), fake, None) for name, fake in methods.items()}
            ),
        }
        for name, fake in fakes.items():
            monkeypatch.setattr(torch.cuda, name, _called_as(getattr(torch.cuda, name), fake))
        generator = {
            "graphsafe_get_state": lambda: self.state,
            "graphsafe_set_state": lambda state: setattr(self, "state", state),
            "clone_state": lambda: "a copy",
        }
        assert generator.keys() <= vars(torch.Generator).keys()
        monkeypatch.setattr(torch.cuda, "default_generators", (SimpleNamespace(**generator),))
        assert hasattr(torch._C, "_cuda_endAllocateToPool") or not torch.backends.cuda.is_built()
        monkeypatch.setattr(torch._C, "_cuda_endAllocateToPool", lambda *a: self.abandoned.append(a), raising=False)
        monkeypatch.setattr(capture, "_unended", [])

    @contextlib.contextmanager
    def _setting(self, name, value):
        before = getattr(self, name)
        setattr(self, name, value)
        try:
            yield
        finally:
            setattr(self, name, before)

    def _begin(self, pool, capture_error_mode):
        assert (self.device, self.state, capture_error_mode) == (DEVICE, "a copy", "thread_local")
        assert self.stream.cuda_stream and not self.capturing
        self.capturing = True
        self.begun.append((pool, self.stream.cuda_stream))

    def _end(self):
        assert self.capturing and self.stream.cuda_stream == self.begun[-1][1]
        self.capturing, invalidated, self.invalidated = False, self.invalidated, False
        if invalidated:
            raise RuntimeError("a previous error during capture")

    def is_as_before(self):
        now = (self.device, self.stream.cuda_stream, self.state, self.capturing, gc.isenabled())
        return now == (None, 0, "the user's", False, True)


def _called_as(real, fake, *first):
    def call(*args, **kwargs):
        inspect.signature(real).bind(*first, *args, **kwargs)
        return fake(*args, **kwargs)

    return call


@pytest.fixture
def simulated(monkeypatch):
    return Simulated(monkeypatch)


def test_a_capture_keeps_out_collections_and_the_tuner_but_not_sampling(simulated):
    recorder = cuda.recorder_for(DEVICE)

    def function(x):
        could_tune = []
        other = threading.Thread(target=lambda: could_tune.append(capture.DEVICE_LOCK.acquire(blocking=False)))
        other.start(), other.join()
        return x, recorder.stream(), simulated.state, gc.isenabled(), *could_tune

    assert recorder.pool().capture(function, [7])[1] == (7, None, "the user's", False, False)
    assert simulated.is_as_before()


def test_graphs_share_a_pool_only_on_one_stream(simulated):
    pools = []
    for stream in (0, 0, 99):
        with torch.cuda.stream(SimpleNamespace(cuda_stream=stream)):
            pools.append(cuda.recorder_for(DEVICE).pool())
            pools[-1].capture(list, [])
    first, second, third = simulated.begun
    assert first == second
    assert (first[0] != third[0], first[1] != third[1]) == (True, True)
    assert cuda.recorder_for(torch.device("cpu")) is None
=======
from fxfuse.replay.cuda import recorder_for
from fxfuse.runtime.capture import DEVICE_LOCK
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


def test_graphs_share_a_pool_only_on_one_stream():
    x, pools, addresses = randn(4), [], []
    for stream in (None, None, torch.cuda.Stream()):
        with torch.cuda.stream(stream):
            pools.append(recorder_for(CUDA).pool())
            addresses.append(pools[-1].capture(lambda: (x + 1).data_ptr(), [])[1])
    assert addresses[0] == addresses[1] != addresses[2]
    assert recorder_for(torch.device("cpu")) is None
>>>>>>> Stashed changes


@pytest.mark.parametrize(
    ("error", "invalidates"),
    [(torch.OutOfMemoryError, False), (KeyboardInterrupt, False), (ValueError, True), (None, True)],
)
<<<<<<< Updated upstream
def test_a_failed_capture_raises_its_first_error_and_leaves_nothing_behind(simulated, error, invalidates):
    def function():
        simulated.invalidated = invalidates
        if error:
            raise error

    pool = cuda.recorder_for(DEVICE).pool()
    with pytest.raises(error or RuntimeError):
        pool.capture(function, [])
    assert simulated.is_as_before()
    assert simulated.abandoned == [(0, simulated.begun[0][0])] * invalidates
    pool.capture(list, [])
    assert simulated.begun[0][0] != simulated.begun[1][0]
=======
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
>>>>>>> Stashed changes
