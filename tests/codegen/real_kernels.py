"""The kernels of the five reference models at their real widths, at any number of rows."""

import functools
from dataclasses import dataclass

import torch

from benchmarks import models
from fxfuse.ir.specs import AttentionSpec, Spec
from fxfuse.options import Options
from fxfuse.survey import survey

ROWS = (1, 16, 32, 64, 2048)
# (queries, keys). Triton specialises on whether 16 divides the keys, and with them the rows of a dense mask.
LENGTHS = ((1, 7), (1, 128), (16, 16), (7, 7), (32, 32), (23, 23), (64, 64), (50, 50), (512, 512), (77, 77), (333, 333))


@dataclass(frozen=True)
class Kernel:
    spec: Spec
    tensors: tuple[torch.Tensor, ...]

    def __str__(self):
        return f"{self.spec.skeleton} on {', '.join('x'.join(map(str, tensor.shape)) for tensor in self.tensors)}"

    def with_rows(self, rows):
        leading = self.tensors[0].shape[:-1]
        resized = [_like(t, (rows, t.shape[-1])) if t.shape[:-1] == leading else t for t in self.tensors]
        return Kernel(self.spec, tuple(resized))

    def with_lengths(self, queries, keys):
        q, k, v, *masks = self.tensors
        factors = [_like(t, (*t.shape[:2], n, t.shape[3])) for t, n in ((q, queries), (k, keys), (v, keys))]
        return Kernel(self.spec, (*factors, *(_like(t, (*t.shape[:2], queries, keys)) for t in masks)))

    def in_every_size_class(self):
        if isinstance(self.spec, AttentionSpec):
            return [self.with_lengths(*lengths) for lengths in LENGTHS]
        return [self.with_rows(rows) for rows in ROWS]


@functools.cache
def kernels_of(name, dtype, attention, padded):
    with torch.device("meta"):
        model = models.build(name, tiny=False, layers=1, attention=attention).to(dtype)
    inputs = models.padded_batch(model, batch=3, length=11)
    if not padded:
        del inputs["attention_mask"]
    journal = survey(model, (), inputs, Options(kernels="triton", strict=True))
    distinct = {(use.op.spec, *((t.shape, t.stride()) for t in use.tensors)): use for use in journal.uses}
    return [Kernel(use.op.spec, use.tensors) for use in distinct.values()]


def _like(tensor, shape):
    """Of another shape, with the axes in the same order in memory."""
    order = sorted(range(len(shape)), key=lambda axis: -tensor.stride(axis - len(shape)))
    return torch.empty_permuted(shape, order, dtype=tensor.dtype, device="meta")
