from pathlib import Path

import pytest

from benchmarks import launch_counts, models

PAGE = Path(__file__).parents[2] / "docs/performance.md"
ROWS = [
    (name, phase)
    for name in launch_counts.TITLES
    for phase in launch_counts.PHASES
    if phase == "prefill" or name in models.DECODERS
]


def test_only_calls_that_give_the_gpu_work_are_counted():
    code = """
buf0 = empty_strided_cuda((4, 8), (8, 1), torch.bfloat16)
triton_poi_fused_add_0.run(arg0, buf0, 32, stream=stream0)
extern_kernels.mm(reinterpret_tensor(buf0, (4, 8), (8, 1), 0), arg1, out=buf1)
buf2 = torch.ops.aten._scaled_dot_product_cudnn_attention.default(buf1, buf1, buf1)
buf3 = torch.ops.aten.reshape.default(buf2, [4, 8])
buf4 = torch.ops.fxfuse.matmul_0123.default([buf3, arg2])
assert_size_stride(buf4, (4, 8), (8, 1))
"""
    assert sorted(launch_counts.calls_in(code)) == ["Inductor", "fxfuse", "library", "library"]


@pytest.mark.sweep
@pytest.mark.parametrize(("name", "phase"), ROWS)
def test_the_documented_generated_launches_are_those_of_the_code(name, phase):
    """Inductor's and the library's counts depend on the release, which the page names."""
    ours, stock = (launch_counts.per_layer(name, phase, fused=fused) for fused in (True, False))
    (line,) = (
        line for line in PAGE.read_text().splitlines() if line.startswith(f"| {launch_counts.TITLES[name]} | {phase} |")
    )
    assert f"({ours['generated']:g} generated" in line
    assert ours["library"] == stock["generated"] == 0
    assert stock["library"] >= 5  # four products and an attention


@pytest.mark.oldest
def test_both_sides_are_counted_with_no_gpu():
    ours, stock = (launch_counts.count("gpt2", "decode", 1, fused=fused) for fused in (True, False))
    assert (ours["library"], stock["library"], stock["generated"]) == (0, 6, 0)  # with the vocabulary's product
    assert ours["generated"] >= 7
    assert stock["Inductor"] > ours["Inductor"] > 0
