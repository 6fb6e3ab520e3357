"""Sizes, layouts and values at the edges of what the kernels take. Most run with an H100's own tiles."""

import math
import re

import pytest
import torch
import torch.nn.functional as F

from fxfuse.codegen.kernel import bind
from fxfuse.private import triton_api
from fxfuse.runtime.loader import keywords_for, load
from fxfuse.runtime.offline import OfflineGpu
from tests import large_calls
from tests.support import Block, assert_same, check, observe

sdpa = F.scaled_dot_product_attention


def layer(m, x):
    h = F.layer_norm(x, x.shape[-1:], m.scale, m.shift)
    q, k, v = (F.linear(h, weight).unflatten(-1, (2, -1)).transpose(1, 2) for weight in (m.q, m.k, m.v))
    x = x + F.linear(sdpa(q, k, v, is_causal=True).transpose(1, 2).flatten(2), m.out, m.shift)
    return F.linear(F.gelu(x), m.vocabulary)


def model(width=8, head=4, vocabulary=8):
    projection = (2 * head, width)
    shapes = {"scale": (width,), "shift": (width,), "out": (width, 2 * head), "vocabulary": (vocabulary, width)}
    return Block(layer, q=projection, k=projection, v=projection, **shapes)


def assert_fused(ran):
    assert (ran.kernels["matmul"], ran.kernels["attention"], ran.heavy) == (3, 1, {})


@pytest.mark.parametrize(
    ("length", "width", "head", "vocabulary"),
    [(1, 1, 1, 1), (17, 33, 8, 65), (65, 17, 40, 211), (129, 7, 80, 17), (2, 257, 96, 3), (33, 3, 256, 129)],
)
def test_sizes_of_one_and_of_one_more_than_a_tile(watched, length, width, head, vocabulary):
    assert_fused(check(model(width, head, vocabulary).bfloat16(), torch.randn(1, length, width).bfloat16()))


@pytest.mark.parametrize("shape", [(0, 5, 8), (3, 0, 8)], ids=str)
def test_an_empty_batch_or_sequence(shape):
    ran = check(model(), torch.randn(shape))
    assert (ran.output.shape, ran.kernels) == (shape, {})
    assert {remark.kind for remark in ran.remarks} == {"fused"}


MASKINGS = {
    "SDPA": lambda q, k, mask: sdpa(q, k, k, mask),
    "SDPA, added": lambda q, k, mask: sdpa(q, k, k, torch.where(mask, 0.0, torch.finfo(q.dtype).min)),
    "causal": lambda q, k, mask: sdpa(q, k, k, mask & mask.new_ones(q.shape[2], k.shape[2]).tril()),
    "filled": lambda q, k, mask: (q @ k.mT).masked_fill(~mask, -math.inf).softmax(-1) @ k,
}


@pytest.mark.parametrize(("batch", "queries", "keys"), [(2, 0, 0), (2, 3, 0), (0, 3, 3)])
@pytest.mark.parametrize("name", MASKINGS)
def test_an_empty_call_with_a_padding_mask(name, batch, queries, keys):
    block = Block(lambda m, q, k, mask: MASKINGS[name](q, k, mask[:, None, None]))
    ran = check(
        block, torch.randn(batch, 2, queries, 8), torch.randn(batch, 2, keys, 8), torch.ones(batch, keys).bool()
    )
    assert [remark.kind for remark in ran.remarks] == ["fused"]


def test_no_keys():
    ran = check(Block(lambda m, q, k: (q @ k.mT).softmax(-1) @ k), torch.randn(2, 3, 8), torch.randn(2, 0, 8))
    assert not ran.output.any()
    assert [remark.kind for remark in ran.remarks] == ["fused"]


LAYOUTS = {
    "transposed": lambda shape: torch.randn(shape[::-1]).permute(*reversed(range(len(shape)))),
    "sliced": lambda shape: torch.randn([2 * size for size in shape])[(slice(1, None, 2),) * len(shape)],
    "expanded": lambda shape: torch.randn(1, *shape[1:]).expand(shape),
    "unaligned": lambda shape: torch.randn(math.prod(shape) + 1)[1:].view(shape),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_inputs_and_weights_in_any_layout(watched, layout):
    block, x = model(), LAYOUTS[layout]((3, 6, 8))
    for parameter in block.parameters():
        parameter.data = LAYOUTS[layout](tuple(parameter.shape))
    assert_fused(check(block, x))
    assert_same(observe(block, x).output, observe(layer, block, x).output)  # `check` passes copies


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast(dtype):
    with torch.autocast("cpu", dtype):
        ran = check(model(16, 8, 16), torch.randn(3, 9, 16), half=True)
    assert_fused(ran)
    assert ran.output.dtype == dtype


def test_fp16_values_near_overflow():
    """Their squares and the scores are past the range of fp16, so sums and the softmax must be in fp32."""

    def function(m, x):
        return F.layer_norm(x, (8,)), sdpa(x[None], x[None], x[None]), F.linear(x, m.weight)

    block = Block(function, weight=(2, 8)).half()
    block.weight.data = torch.tensor([[0.125], [1.0]]).half().repeat(1, 8)
    ran = check(block, (65_000 - 9_000 * torch.rand(2, 5, 8)).half())
    assert ran.kernels == {"row": 1, "attention": 1, "matmul": 1}
    normed, attended, projected = ran.output
    assert all(tensor.isfinite().all() for tensor in (normed, attended, projected[..., 0]))
    assert projected[..., 1].isinf().all()


@pytest.mark.parametrize("rows", [3, 20], ids=["as a prologue", "alone"])
def test_a_large_mean(watched, rows):
    block = Block(lambda m, x: F.linear(F.layer_norm(x, (300,)), m.weight), weight=(8, 300))
    assert check(block, torch.randn(rows, 300) + 200).kernels["row"] == (rows > 16)


SCALES = {
    "a parameter": lambda m, q: (q @ q.mT * m.scale.exp()).softmax(-1) @ q,
    "one for each head": lambda m, q: (q @ q.mT / m.scales).softmax(-1) @ q,
    "of the length": lambda m, q: (q @ q.mT / math.sqrt(q.shape[2])).softmax(-1) @ q,
    "of the length, in SDPA": lambda m, q: sdpa(q, q, q, scale=1 / q.shape[2]),
    "of the length, on the queries": lambda m, q: sdpa(q / q.shape[2], q, q),
}


@pytest.mark.parametrize("name", SCALES)
def test_a_scale_that_is_a_tensor_or_depends_on_a_size(name):
    block = Block(SCALES[name], scale=(), scales=(2, 1, 1))
    check(block, torch.randn(3, 2, 5, 8))
    block.scale.data += 1
    longer = torch.randn(3, 2, 11, 8)
    ran = observe(block, longer)
    assert_same(ran.output, observe(SCALES[name], block, longer).output)
    assert ran.kernels == {"attention": 1}


@pytest.mark.parametrize("skeleton", large_calls.SKELETONS)
class TestSizesThatOnlyAGpuHolds:
    def test_offsets_past_two_to_the_31(self, skeleton):
        assert large_calls.error_at_far_offsets(skeleton, torch.device("cpu")) < large_calls.TOLERANCE

    def test_a_long_grid_has_one_axis_and_no_stride_is_multiplied_in_32_bits(self, skeleton):
        spec, meta = large_calls.spec_of(skeleton), torch.device("meta")
        ((call, tile),) = OfflineGpu("sm_90").launches(spec, large_calls.many_blocks(skeleton, meta))
        assert large_calls.MAX_BLOCKS < call.programs(tile) < 2**31
        strided = bind(spec, [torch.empty(*t.shape, 2, dtype=t.dtype, device=meta)[..., 0] for t in call.tensors])
        code = triton_api.compile_for(load(call.source), 90, keywords_for(strided, tile, 90))[0].asm
        assert set(re.findall(r"%ctaid\.(\w)", code["ptx"])) == {"x"}
        narrow = set(re.findall(r"(%[a-z][\w.]*): i32", code["ttir"]))  # sizes are in upper case
        assert narrow
        for result, operation, used in re.findall(r"(%[\w.]+) = (\S+) (.*[ x]i32>?) loc", code["ttir"]):
            if narrow & set(re.findall(r"%[\w.]+", used)):
                assert operation != "arith.muli", used
                narrow.add(result)
