import pytest

from fxfuse.frontend import dispatch
from fxfuse.frontend.optimized import unfused
from fxfuse.integrations.generation import loop


@pytest.fixture
def calls(monkeypatch):
    """The cache of each call of an optimised model, which runs uncompiled."""
    seen = []

    def uncompiled(self, model, method, args, kwargs):
        seen.append(kwargs.get("cache", kwargs.get("past_key_values")))
        with unfused():
            return dispatch.call(model, method, args, kwargs)

    monkeypatch.setattr(dispatch.Dispatcher, "__call__", uncompiled)
    return seen


@pytest.fixture(params=["ready", "late"])
def flags(request, monkeypatch):
    """Whether the stop flag has reached the host when the loop first looks."""
    monkeypatch.setattr(loop.HostCopy, "is_ready", lambda self: request.param == "ready")
    return request.param
