import gc
import logging

import pytest
import torch

from fxfuse.runtime import devices
from tests.watched import Watched

pytest.register_assert_rewrite("tests.support", "tests.gpu.support", "tests.near_misses.tables")

# pytest gives each logger that does not propagate a handler, and torch then prints every graph and guard for this one.
logging.getLogger("torch.__trace").handlers.clear()
logging.getLogger("torch.__trace").propagate = True

# At the default of 700, collections over the objects of torch and transformers take a tenth of the run.
gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def isolated():
    """Workers share the cores, and no test may see another's random state or compiled graphs."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.compiler.reset()
    gc.collect(1)  # a few objects in a cycle may hold gigabytes


@pytest.fixture(autouse=True, scope="session")
def own_cache_folder(tmp_path_factory):
    """On a GPU, tests would otherwise read and write the user's tuning cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FXFUSE_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def watched(monkeypatch):
    device = Watched()
    monkeypatch.setattr(devices, "device_for", lambda _: device)
    return device
