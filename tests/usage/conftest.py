import pytest
import torch


@pytest.fixture(autouse=True)
def isolated():
    """Unlike elsewhere, graphs outlive a test, so that the tests of one model share its compilations."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
