import pytest

from fxfuse.runtime import devices, ops
from fxfuse.runtime.tuning import chooser
from fxfuse.runtime.tuning.chooser import Chooser
from fxfuse.runtime.tuning.progress import Progress
from tests.runtime.stand_in import StandIn


@pytest.fixture
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("FXFUSE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def gpu(monkeypatch, cache):
    stand_in = StandIn()
    monkeypatch.setattr(devices, "device_for", lambda device: stand_in)
    monkeypatch.setattr(chooser, "_progress", Progress())
    return stand_in


@pytest.fixture
def new_op(monkeypatch):
    """Ops live as long as the process. This gives one as a new process would: nothing chosen, reported or warned of."""
    monkeypatch.setattr(ops, "_warned", set())

    def new(spec, kernels="triton", strict=True, tune=True):
        op = ops.op_for(spec, ops.Policy(kernels, strict, tune=tune))
        monkeypatch.setattr(op, "chooser", Chooser(vendor=kernels == "auto", tune=tune, strict=strict))
        monkeypatch.setattr(op, "failures", {})
        return op

    return new
