import pytest
import torch

pytest.register_assert_rewrite("tests.support")


@pytest.fixture(autouse=True)
def isolated():
    """Workers share the cores, and no test may see another's random state or compiled graphs."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.compiler.reset()
