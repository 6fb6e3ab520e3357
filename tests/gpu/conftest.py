import contextlib
import os
import threading
import uuid

import pytest
import torch

from fxfuse.runtime import ops
from fxfuse.runtime.cuda_graphs.cuda import CudaPool
from fxfuse.runtime.devices import Gpu
from tests.gpu.support import REAL


@pytest.fixture(autouse=True)
def on_a_gpu(monkeypatch):
    if not torch.cuda.is_available():
        pytest.fail("torch sees no GPU; `python -m tests.simgpu -m pytest -m gpu` uses a simulated one", pytrace=False)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # which would blur CLIP's patch embedding in fp32
    # Tests run side by side, and each would otherwise start a compiler for every core.
    with torch._inductor.config.patch({"compile_threads": 1, "triton.autotune_pointwise": REAL}), torch.no_grad():
        yield
    try:
        torch.cuda.synchronize()  # a kernel's fault surfaces late, and must not be laid on the next test
    except RuntimeError:
        if "PYTEST_XDIST_WORKER" in os.environ:  # the context stays broken, and xdist replaces a worker that ends
            os._exit(1)
        raise
    torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def few_tiles(request, monkeypatch):
    """Compiling every tile would take most of a test's time. test_kernels.py and a real GPU's sweep do that."""
    if not (REAL and request.node.get_closest_marker("sweep")):
        monkeypatch.setattr(Gpu, "tiles", lambda *args, every=Gpu.tiles: every(*args)[:2])


@pytest.fixture
def new_process(monkeypatch, tmp_path):
    """Ops and their tuning last as long as the process. This gives a test its own, and an empty store."""
    name = uuid.uuid4().hex
    monkeypatch.setattr(ops, "_ops", {})
    monkeypatch.setattr(ops, "fingerprint", lambda: name)
    monkeypatch.setenv("FXFUSE_CACHE_DIR", str(tmp_path / "cache"))


class Graphs:
    """Counts fxfuse's CUDA graphs, without the tuner's. If `error` is set, a capture raises it."""

    def __init__(self):
        self.captures = self.replays = 0
        self.error, self.captured_args, self.autocast_cache = None, [], []
        self._lock = threading.Lock()

    def capture(self, pool, function, args, stock=CudaPool.capture):
        def run(*args):
            if self.error is not None:
                raise self.error
            self.autocast_cache.append(torch.is_autocast_cache_enabled())
            return function(*args)

        def counted_replay():
            with self._lock:
                self.replays += 1
            replay()

        replay, outputs = stock(pool, run, args)
        with self._lock:
            self.captures += 1
        self.captured_args.append({arg.data_ptr() for arg in args if torch.is_tensor(arg)})
        return counted_replay, outputs

    @contextlib.contextmanager
    def replaying(self, at_least):
        before = self.replays
        yield
        assert self.replays - before >= at_least


@pytest.fixture
def graphs(monkeypatch):
    graphs = Graphs()
    monkeypatch.setattr(CudaPool, "capture", lambda *args: graphs.capture(*args))
    return graphs
