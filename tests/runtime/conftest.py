import pytest

from fxfuse.runtime import devices, ops
from tests.runtime.stand_in import StandIn


@pytest.fixture
def gpu(monkeypatch):
    stand_in = StandIn()
    monkeypatch.setattr(devices, "device_for", lambda device: stand_in)
    return stand_in


@pytest.fixture
def new_op(monkeypatch):
    """Ops live as long as the process, so each test gets them with nothing chosen, reported or warned of."""
    monkeypatch.setattr(ops, "_warned", set())

    def new(spec, kernels="triton", strict=True):
        op = ops.op_for(spec, ops.Policy(kernels, strict))
        monkeypatch.setattr(op, "choices", {})
        monkeypatch.setattr(op, "setbacks", {})
        return op

    return new
