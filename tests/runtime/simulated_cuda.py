"""As much of `torch.cuda` as timing uses, on a clock of its own. Calls must fit the real signatures."""

import contextlib
import inspect
from types import SimpleNamespace

import torch

PYTHON_MILLISECONDS = 0.03


class SimulatedCuda:
    def __init__(self, monkeypatch):
        self.clock, self.graphs, self.places = 0.0, [], set()
        self.device = self.stream = self.capturing = None
        fakes = {
            "device": lambda device: self._setting("device", device),
            "stream": lambda stream: self._setting("stream", stream),
            "graph": self._capture,
            "Stream": lambda device: object(),
            "Event": self._event,
            "CUDAGraph": self._graph,
            "synchronize": self._synchronize,
            "get_device_properties": lambda device: SimpleNamespace(L2_cache_size=50 << 20),
        }
        for name, fake in fakes.items():
            monkeypatch.setattr(torch.cuda, name, _called_as(getattr(torch.cuda, name), fake))
        monkeypatch.setattr(torch, "zeros", self._zeros)

    def launch(self, name, milliseconds):
        self.places.add((self.device, self.stream))
        if self.capturing:
            self.capturing.kernels.append((name, milliseconds))
        else:
            self.clock += PYTHON_MILLISECONDS + milliseconds

    @contextlib.contextmanager
    def _setting(self, name, value):
        before = getattr(self, name)
        setattr(self, name, value)
        yield
        setattr(self, name, before)

    def _capture(self, graph, stream, capture_error_mode):
        assert stream is self.stream is not None
        assert capture_error_mode == "thread_local"
        return self._setting("capturing", graph)

    def _synchronize(self):
        assert not self.capturing

    def _event(self, enable_timing):
        event = SimpleNamespace(synchronize=self._synchronize, elapsed_time=lambda end: end.at - event.at)
        event.record = lambda: setattr(event, "at", self.clock)
        return event

    def _graph(self):
        graph = SimpleNamespace(kernels=[])
        graph.replay = lambda: self.launch("replay", sum(time for _, time in graph.kernels))
        self.graphs.append(graph)
        return graph

    def _zeros(self, *shape, dtype, device):
        size = torch.empty(shape, dtype=dtype, device="meta").nbytes
        return SimpleNamespace(sum=lambda axis: self.launch(f"read {size >> 20} MiB", 0.04))


def _called_as(real, fake):
    def call(*args, **kwargs):
        inspect.signature(real).bind(*args, **kwargs)
        return fake(*args, **kwargs)

    return call
