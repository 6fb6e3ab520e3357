"""What the dequantising kernel computes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fxfuse.codegen.kernel import Spec
from fxfuse.ir.quantisation import Quantisation


@dataclass(frozen=True)
class DequantiseSpec(Spec):
    """A whole weight in `dtype`, from its codes and then its scales. It is for products with many rows."""

    skeleton = "dequantise"
    quantisation: Quantisation
    dtype: torch.dtype

    def allocate(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        codes = tensors[0]
        return [codes.new_empty((codes.shape[0], self.quantisation.columns(codes)), dtype=self.dtype)]
