import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import launch_counts
from testbed import models

ROOT = Path(__file__).parents[2]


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
@pytest.mark.parametrize("name", launch_counts.TITLES)
def test_the_documented_launches_of_fxfuse_are_those_of_the_code(name):
    """Stock Inductor's counts depend on the release, which the page names."""
    command = [sys.executable, "-m", "benchmarks.launch_counts", name]
    printed = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout
    rows = [line for line in printed.splitlines() if line.startswith(f"| {launch_counts.TITLES[name]} |")]
    assert len(rows) == 1 + (name in models.DECODERS)
    for row in rows:
        ours, stock = row.removesuffix(" |").rsplit(" | ", 1)
        assert f"{ours} |" in (ROOT / "docs/internals/benchmarks.md").read_text()
        assert "generated" not in stock
        assert float(re.search(r"([\d.]+) library", stock)[1]) >= 5  # four products and an attention
