"""Vision towers that attend window by window, and other code between graph breaks that meets a new size."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers

import fxfuse
from fxfuse.frontend.fragments import PIECE_BY_PIECE
from testbed.models import randomise
from tests.support import STRICT, Block, assert_same, observe


def attend(x):
    return F.scaled_dot_product_attention(x, x, x)


def windowed(m, x, lengths):
    x = F.linear(x, m.w)
    return torch.cat([attend(piece) for piece in x.split(lengths.tolist(), 1)], 1)


def runs(function, *calls):
    """Returns the last call, the number of graphs after each call, and the reasons of all remarks."""
    model, graphs = fxfuse.optimize(Block(function, w=(8, 8)), **STRICT), []
    for lengths in calls:
        given = torch.randn(2, sum(lengths), 8), torch.tensor(lengths)
        ran = observe(model, *given)
        assert_same(ran.output, observe(function, model, *given).output)
        graphs.append(fxfuse.report(model).graphs)
    return ran, graphs, [remark.reason for remark in fxfuse.report(model).remarks]


@pytest.mark.oldest
def test_all_numbers_of_windows_share_their_graphs():
    ran, graphs, reasons = runs(windowed, [3, 4], [5, 2, 6], [2, 3, 4, 5])
    assert (ran.kernels, len(set(graphs))) == ({"matmul": 1, "attention": 4}, 1)
    assert PIECE_BY_PIECE in reasons


@pytest.mark.sweep
def test_one_attention_after_such_lengths_is_compiled_with_its_neighbours():
    def function(m, x, lengths):
        return F.linear(attend(torch.cat(x.split(lengths.tolist(), 1)[::-1], 1)), m.w)

    ran, _, reasons = runs(function, [3, 4])
    assert ran.kernels == {"matmul": 1, "attention": 1} and PIECE_BY_PIECE not in reasons


def checked(x):
    x = x * len(f"{x.shape[1]}")  # specialises on the length
    x.sum().item()
    return x


@pytest.mark.sweep
def test_a_function_that_fuses_nothing_is_not_compiled_for_another_size():
    ran, graphs, _ = runs(lambda m, x, lengths: F.linear(checked(x), m.w), [3], [12], [100])
    assert (ran.kernels, len(set(graphs))) == ({"matmul": 1}, 1)


@pytest.mark.sweep
def test_a_function_that_fuses_after_its_graph_break_is():
    def function(m, x, lengths):
        x = x * len(f"{x.shape[1]}")
        x.sum().item()
        return F.linear(x, m.w)

    ran, graphs, _ = runs(function, [3], [12])
    assert ran.kernels == {"matmul": 1} and graphs[1] > graphs[0]


@pytest.mark.sweep
def test_a_new_image_size_does_not_compile_qwens_tower_again():
    sizes = {"hidden_size": 32, "intermediate_size": 48}
    text = sizes | {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 99}
    text |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
    vision = sizes | {"depth": 2, "num_heads": 2, "out_hidden_size": 32, "patch_size": 2, "window_size": 8}
    config = transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision | {"fullatt_block_indexes": [1]})
    stock = randomise(transformers.Qwen2_5_VLForConditionalGeneration(config).model.visual.eval(), gain=5.0)
    model, graphs = fxfuse.optimize(copy.deepcopy(stock), **STRICT), []
    for height, width, windows in ((8, 8, 4), (8, 12, 6), (12, 10, 9)):
        given = torch.randn(height * width, 24), torch.tensor([[1, height, width]])
        ran = observe(model, *given)
        assert_same(ran.output, observe(stock, *given).output)
        assert (ran.kernels["heads"], ran.kernels["attention"]) == (4, windows + 1)
        graphs.append(fxfuse.report(model).graphs)
    assert len(set(graphs)) == 1
