import pytest
import torch

from tests.replay.stand_in import StandIn


@pytest.fixture
def gpu(monkeypatch):
    with torch.no_grad():
        yield StandIn.install(monkeypatch)
