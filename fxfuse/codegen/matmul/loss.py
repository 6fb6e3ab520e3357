"""A head and its cross-entropy as one op, which works through the vocabulary in chunks.

Each chunk is an ordinary matmul, so any epilogue, bias or adapter has its gradient. Chunks of the vocabulary, unlike
chunks of the rows, write each row of the weight's gradient once, and their number does not depend on the batch.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxfuse.codegen import recompute
from fxfuse.codegen.autograd import Forward, Gradients, differentiate
from fxfuse.codegen.kernel import Run
from fxfuse.codegen.kernel import reference as reference_of
from fxfuse.codegen.matmul import backward
from fxfuse.codegen.matmul.cross_entropy import Statistics, gradient, statistics
from fxfuse.codegen.matmul.spec import Loss, MatmulSpec
from fxfuse.codegen.row.spec import Factor
from fxfuse.codegen.snapshot import SNAPSHOT
from fxfuse.private import storages

_MIN_CHUNK, _MAX_CHUNK = 1024, 16_384  # columns; a row kernel holds a chunk's row in one block
_MIN_ROWS = 256


def reference(spec: MatmulSpec, tensors: Sequence[Tensor]) -> list[Tensor]:
    assert spec.loss is not None
    outputs, labels = reference_of(replace(spec, loss=None), tensors[:-1]), tensors[-1]
    logits, classes = outputs[spec.loss.logits].float(), labels.long().clamp(min=0).flatten()
    losses = F.cross_entropy(
        logits.reshape(len(classes), -1), classes, reduction="none", label_smoothing=spec.loss.smoothing
    )
    return [*outputs[: spec.loss.returns], losses.view(labels.shape)]


def head_and_loss(run: Run, spec: MatmulSpec, tensors: Sequence[Tensor]) -> list[Tensor]:
    head, given = backward.prepared(run, replace(spec, loss=None), tensors[:-1])

    def forward(given: Sequence[Tensor], wanted: list[int]) -> Forward:
        assert spec.loss is not None
        chunks = _Chunks(run, head, spec.loss, given, wanted)
        with recompute.through(None):  # this op saves no product, so no result is a formula of saved tensors
            return (chunks.with_gradients if chunks.is_frozen(given) else chunks.forward)(given, tensors[-1])

    return differentiate(forward, given)


def chunk_width(depth: int) -> int:
    """Returns the columns of a chunk, which then takes about as much memory as the activations of an MLP."""
    return min(max(8 * depth // _MIN_CHUNK, 1) * _MIN_CHUNK, _MAX_CHUNK)


class _Chunks:
    """It lives as long as the autograd node, so holds no tensor."""

    def __init__(self, run: Run, head: MatmulSpec, loss: Loss, tensors: Sequence[Tensor], wanted: list[int]) -> None:
        self.run, self.head, self.loss, self.wanted = run, head, loss, wanted
        self.axes = _column_axes(head, len(tensors))
        self.classes, self.depth = map(int, head.linears(tensors)[0].weight.shape)
        width = chunk_width(self.depth)
        self.columns = [slice(start, min(start + width, self.classes)) for start in range(0, self.classes, width)]
        self.stores = loss.returns > 0 or len(self.columns) == 1

    def forward(self, tensors: Sequence[Tensor], labels: Tensor) -> Forward:
        stored, constant = self._whole(tensors) if self.stores else ([], [])
        found = self._statistics(tensors, labels, stored)
        returned, count = stored[: self.loss.returns], len(tensors)
        marked = len(returned) if type(labels) is Tensor and storages.can_mark() else 0

        def rule(saved: Sequence[Tensor], given: Gradients) -> dict[int, Tensor]:
            tensors, (labels, peak, log_total, *stored) = list(saved[:count]), saved[count:]
            if not self.stores:  # on a copy, or AOTAutograd would save the forward pass's chunks instead
                tensors[0] = SNAPSHOT(tensors[0])
            if not all(map(storages.mark_of, stored[:marked])):  # the caller may have written to the logits
                _, peak, log_total = self._statistics(tensors, labels, stored := [])
            return self._gradients(tensors, labels, peak, log_total, stored, given)

        kept = [*map(_marked if marked else SNAPSHOT, returned), *stored[len(returned) :]]
        saved = [*tensors, labels, found.peak, found.log_total, *kept]
        return Forward([*returned, found.losses], saved, rule, constant)

    def is_frozen(self, tensors: Sequence[Tensor]) -> bool:
        """Returns whether `with_gradients` serves this call. In fp16, an unscaled gradient would underflow."""
        by_row = (tensor.dim() > 1 and place not in self.axes for place, tensor in enumerate(tensors[1:], 1))
        is_plain = not any(by_row) and all(tensors[place].dim() < 2 for place, axis in self.axes.items() if axis < 0)
        has_rows = type(tensors[0]) is Tensor and tensors[0].numel() > 0  # a trace would fix their number
        return self.wanted == [0] and not self.stores and self.head.dtype != torch.float16 and is_plain and has_rows

    def with_gradients(self, tensors: Sequence[Tensor], labels: Tensor) -> Forward:
        """Computes x's gradient with the losses, for some rows at a time, so that no logits are computed twice.

        Only a frozen head allows this: each row of that gradient is a multiple of its loss's gradient.
        """
        x, height, losses, slopes = tensors[0], max(self.depth, _MIN_ROWS), [], []
        for rows, own in zip(x.reshape(-1, self.depth).split(height), labels.reshape(-1, 1).split(height), strict=True):
            part = [rows, *tensors[1:]]
            stored, _ = self._whole(part)
            found = self._statistics(part, own, stored)
            losses.append(found.losses)
            given = [torch.ones_like(found.losses)]
            slopes.append(self._gradients(part, own, found.peak, found.log_total, stored, given)[0])
            del stored

        def rule(saved: Sequence[Tensor], given: Any) -> dict[int, Tensor]:
            return {0: saved[0] * given[0]}

        return Forward([torch.cat(losses).view(labels.shape)], [torch.cat(slopes).view(x.shape)], rule)

    def _whole(self, tensors: Sequence[Tensor]) -> tuple[Sequence[Tensor], list[Tensor]]:
        """Returns the head's outputs, and the returned ones among them that need no gradient."""
        products = functools.partial(_OutputsOnly, len(self.head.branch_of_outputs))
        made = backward.forward(self.run, self.head, products, tensors, self.wanted)
        return made.outputs, [out for out in made.outputs[: self.loss.returns] if any(out is c for c in made.constant)]

    def _each(self, tensors: Sequence[Tensor], stored: Sequence[Tensor]) -> Iterator[tuple[slice, Tensor, Forward]]:
        """Yields each chunk's columns, their numbers and its matmul, whose outputs are those in `stored` if any are."""
        numbers = torch.arange(self.classes, dtype=torch.float32, device=tensors[0].device)
        for columns in self.columns:
            own = [_cut(t, self.axes[place], columns) if place in self.axes else t for place, t in enumerate(tensors)]
            outputs = [_cut(each, -1, columns) for each in stored]
            products = functools.partial(_Stored, outputs) if stored else backward.Products
            yield columns, numbers[columns], backward.forward(self.run, self.head, products, own, self.wanted)

    def _statistics(self, tensors: Sequence[Tensor], labels: Tensor, stored: Sequence[Tensor]) -> Statistics:
        def logits() -> Iterator[tuple[Tensor, Tensor]]:
            if stored:
                numbers = torch.arange(self.classes, dtype=torch.float32, device=labels.device)
                yield from ((_cut(stored[self.loss.logits], -1, each), numbers[each]) for each in self.columns)
            else:  # as the backward pass computes them, to the last bit
                yield from ((made.outputs[self.loss.logits], own) for _, own, made in self._each(tensors, stored))

        return statistics(self.run, logits(), labels, self.classes, self.loss.smoothing)

    def _gradients(
        self,
        tensors: Sequence[Tensor],
        labels: Tensor,
        peak: Tensor,
        log_total: Tensor,
        stored: Sequence[Tensor],
        given: Gradients,
    ) -> dict[int, Tensor]:
        *of_outputs, of_losses = given
        index, found = self.loss.logits, dict[int, Tensor]()
        for columns, numbers, made in self._each(tensors, stored):
            seeds = [None if each is None else _cut(each, -1, columns) for each in of_outputs]
            seeds += [None] * (len(made.outputs) - len(seeds))
            if of_losses is not None:
                rows = labels, peak, log_total, of_losses
                logits = _cut(stored[index], -1, columns) if stored else made.outputs[index]
                seeds[index] = gradient(
                    self.run, logits, numbers, rows, seeds[index], self.classes, self.loss.smoothing
                )
                del logits
            saved, rule = made.saved, made.backward
            del made
            for place, part in rule(saved, seeds).items():
                if len(self.columns) == 1:
                    found[place] = part
                elif place not in self.axes:
                    found[place] = found[place].add_(part) if place in found else part.to(torch.float32, copy=True)
                else:
                    if place not in found:
                        found[place] = torch.empty_like(tensors[place], dtype=part.dtype)
                    _cut(found[place], self.axes[place], columns).copy_(part)
            del saved, seeds
        return found


class _OutputsOnly(backward.Products):
    """Stores only the first `count` outputs, and none of the products that a derivative would read."""

    def __init__(self, count: int, *args: Any) -> None:
        super().__init__(*args)
        self.count = count

    def multiply(self, spec: MatmulSpec, tensors: Sequence[Tensor]) -> list[Tensor]:
        (branch,) = spec.branches
        epilogue = replace(branch.epilogue, outputs=branch.epilogue.outputs[: self.count])
        outputs = super().multiply(replace(spec, branches=(replace(branch, epilogue=epilogue),)), tensors)
        return outputs + outputs[:1] * (len(branch.epilogue.outputs) - self.count)


class _Stored(backward.Products):
    """Takes a chunk's outputs from the stored ones, unless its derivative needs a product that is not among them."""

    def __init__(self, outputs: list[Tensor], *args: Any) -> None:
        super().__init__(*args)
        self.outputs = outputs

    def multiply(self, spec: MatmulSpec, tensors: Sequence[Tensor]) -> list[Tensor]:
        is_stored = len(spec.branch_of_outputs) == len(self.outputs)
        return self.outputs if is_stored else super().multiply(spec, tensors)


def _column_axes(head: MatmulSpec, count: int) -> dict[int, int]:
    """Maps the place of each tensor that varies by column of the head to the axis along which it does."""
    (branch,), (places,) = head.branches, head.split(range(count)).branches
    axes = {place: 0 for each in places.linears for place in (each.weight, each.bias) if place is not None}
    operands = zip(places.operands, branch.operands, strict=True)
    return axes | {place: 0 if isinstance(kind, Factor) else -1 for place, kind in operands if kind.columns}


def _marked(output: Tensor) -> Tensor:
    """Returns an alias to save, on which a write clears a mark instead of making autograd raise.

    A trace saves a copy instead, since a compiled backward pass would see neither.
    """
    storages.mark(output)
    return output.data


def _cut(tensor: Tensor, axis: int, columns: slice) -> Tensor:
    return tensor.narrow(axis, columns.start, columns.stop - columns.start)
