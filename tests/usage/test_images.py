import pytest
import torch
import torch.nn.functional as F

import fxfuse
from fxfuse import dispatch
from tests.support import STRICT, Block, assert_same, observe


@pytest.mark.oldest
def test_the_first_graphs_are_each_for_one_size_of_image_and_any_batch(monkeypatch):
    def function(m, images):
        return F.linear(images.permute(0, 2, 3, 1), m.weight)

    monkeypatch.setattr(dispatch, "FIXED_IMAGE_GRAPHS", 2)
    model, graphs = fxfuse.optimize(Block(function, weight=(4, 3)), **STRICT), []
    for batch, size in ((2, 16), (5, 16), (2, 17), (2, 18), (4, 19)):
        images = torch.randn(batch, 3, size, size)
        ran = observe(model, images)
        assert_same(ran.output, observe(function, model, images).output)
        assert (ran.kernels, vars(images)) == ({"matmul": 1}, {})
        graphs.append(fxfuse.report(model).graphs)
    assert graphs == [1, 1, 2, 3, 3]
