import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import fxfuse
from fxfuse.frontend import dispatch
from tests.support import STRICT, Block, assert_same, observe, swept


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


def graphs_for_three_heights(function, width=16, **shapes):
    model = fxfuse.optimize(Block(function, **shapes), **STRICT)
    for height in (20, 24, 28):
        x = torch.randn(2, 3, height, width or height)
        ran = observe(model, x)
        assert_same(ran.output, observe(function, model, x).output)
        assert ran.kernels and vars(x) == {}
    return fxfuse.report(model).graphs


def biased(m, bias):
    q = bias.new_ones(*bias.shape[:3], 8).cumsum(2).sin()
    return F.scaled_dot_product_attention(q, q, q, bias)


@pytest.mark.oldest
@pytest.mark.parametrize(
    ("function", "width"),
    [
        pytest.param(lambda m, x: F.linear(F.layer_norm(x, (16,)), m.a), 16, id="three choices"),
        pytest.param(lambda m, x: F.scaled_dot_product_attention(x, x, x), 16, id="three heads"),
        swept(lambda m, x: F.linear(x.transpose(1, 2).flatten(2), m.b), 16, id="merged heads"),
        swept(lambda m, x: F.conv2d(F.linear(x, m.a), m.c), 16, id="a convolution of features"),
        swept(biased, None, id="a bias for three heads"),
    ],
)
def test_a_sequence_of_the_shape_of_images_has_one_graph_for_all_lengths(function, width):
    assert graphs_for_three_heights(function, width, a=(4, 16), b=(4, 48), c=(2, 3, 1, 1)) == 1


def convolved(m, x):
    return F.conv2d((x.float() - 0.5) / 0.2, m.a.view(48, 3, 4, 4), stride=4).flatten(2).mT


def reshaped(m, x):
    return x.view(len(x), 3, -1, 4, 4, 4).permute(0, 2, 4, 1, 3, 5).flatten(3)


@pytest.mark.parametrize(
    "patches",
    [
        convolved,
        swept(reshaped),
        swept(lambda m, x: F.unfold(x, 4, stride=4).mT, id="unfolded"),
        swept(lambda m, x: F.pixel_unshuffle(x, 4).permute(0, 2, 3, 1), id="unshuffled"),
        swept(lambda m, x: checkpoint(convolved, m, x, use_reentrant=False), id="in a checkpoint"),
    ],
)
def test_what_is_cut_into_patches_is_an_image(patches):
    assert graphs_for_three_heights(lambda m, x: F.linear(patches(m, x), m.a), a=(48, 48)) == 3


def test_an_image_stays_one_beside_a_sequence_of_its_shape():
    def function(m, images, text):
        return F.linear(convolved(m, images), m.a), F.linear(text, m.b)

    model, graphs = fxfuse.optimize(Block(function, a=(48, 48), b=(4, 16)), **STRICT), []
    for height, length in ((16, 20), (16, 24), (20, 24)):
        assert observe(model, torch.randn(2, 3, height, 16), torch.randn(2, 3, length, 16)).kernels == {"matmul": 2}
        graphs.append(fxfuse.report(model).graphs)
    assert graphs == [1, 1, 2]
