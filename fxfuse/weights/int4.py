"""`precision="int4"`: each weight is rounded to the nearest of 16 even steps over its group's range."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from fxfuse.ir.expr import operand
from fxfuse.ir.quantisation import Blocks, Quantisation

GROUP = 128
CODES, SCALES = torch.uint8, torch.bfloat16
INT4 = Quantisation(4, (Blocks(1, GROUP),) * 2, operand(0), -operand(1) * operand(0))


def shapes(rows: int, columns: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Returns the shape of the codes, and that of each group's scale and zero point."""
    return (rows, columns // 2), (*INT4.blocks[0].shape(rows, columns), 2)


def quantise(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Overwrites the fp32 `rows`. A zero point is a code, so a zero weight stays zero."""
    columns = rows.shape[1]
    groups = (F.pad(rows, (0, -columns % GROUP)) if columns % GROUP else rows).unflatten(1, (-1, GROUP))
    low, high = torch.aminmax(groups, dim=2, keepdim=True)
    low, high = low.clamp_(max=0), high.clamp_(min=0)
    # The scale is rounded up, so that the steps cover the range. A group that is not finite stays so through it.
    scales = ((high / 15 - low / 15) * (1 + 2**-8)).clamp_(min=torch.finfo(SCALES).tiny).to(SCALES)
    zeros = (-low / scales).round_().nan_to_num_()
    codes = groups.div_(scales).round_().add_(zeros).nan_to_num_().clamp_(0, 15).to(CODES).flatten(1)[:, :columns]
    return codes[:, 0::2] | codes[:, 1::2] << 4, torch.cat([scales, zeros.to(SCALES)], 2)
