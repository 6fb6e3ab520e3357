"""Each spec's backward pass, as more specs. They are derived from its formulas, and run as any other op does."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from fxfuse.codegen.attention.backward import attention
from fxfuse.codegen.autograd import Run
from fxfuse.codegen.heads.backward import heads
from fxfuse.codegen.matmul.backward import matmul
from fxfuse.codegen.row.backward import row
from fxfuse.ir.specs import AttentionSpec, HeadsSpec, MatmulSpec, RowSpec, Spec


def with_gradients(run: Run, spec: Spec, tensors: Sequence[Tensor]) -> list[Tensor]:
    """The spec's results, tied into autograd. `run` computes any spec."""
    if isinstance(spec, RowSpec):
        return row(run, spec, tensors)
    if isinstance(spec, MatmulSpec):
        return matmul(run, spec, tensors)
    if isinstance(spec, HeadsSpec):
        return [heads(run, spec, tensors)]
    assert isinstance(spec, AttentionSpec)
    return [attention(run, spec, tensors)]
