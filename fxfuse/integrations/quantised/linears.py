"""Lets a trace see a library's quantised linear as an ordinary one on `DEQUANTISE`, whose codes the kernels read."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from fxfuse.compat import picklable
from fxfuse.frontend.optimized import Attribute
from fxfuse.integrations.quantised import bitsandbytes, block_fp8, fp8_experts, torchao
from fxfuse.integrations.quantised.stored import NO_SCALES, Stored, class_name, is_sound, why_damaged, why_unreadable
from fxfuse.integrations.quantised.tracing import is_traced
from fxfuse.ir.quantisation import DEQUANTISE
from fxfuse.options import Options
from fxfuse.reports.remarks import Remark

_READERS = {
    "torch.Linear.forward": torchao.read,
    "bitsandbytes.Linear4bit.forward": bitsandbytes.read,
    "transformers.FP8Linear.forward": block_fp8.read,
}


def _reader_of(kind: type[Module]) -> Callable[[Any, torch.dtype], Stored | str] | None:
    """A reader takes the input's dtype. It gives a reason if the layout is not one that it knows."""
    library = (getattr(kind.forward, "__module__", None) or "").partition(".")[0]
    return _READERS.get(f"{library}.{getattr(kind.forward, '__qualname__', '')}")


def _is_quantised(module: Any) -> bool:
    reader = _reader_of(type(module))
    # Reading the attribute would compute a parametrised weight.
    weight = dict(module.named_parameters(recurse=False)).get("weight") if reader else None
    return weight is not None and (reader is not torchao.read or class_name(weight) in torchao.CLASSES)


def _each(model: Module) -> Iterator[tuple[str, Stored | str]]:
    for path, module in model.named_modules():
        if _is_quantised(module) and (read := _reader_of(type(module))):
            yield path, read(module, torch.float32)
        elif fp8_experts.are_experts(module):
            yield from ((path, stack) for stack in fp8_experts.read(module, torch.float32))


def check(model: Module) -> None:
    """Refuses a model whose scales do not fit their weight. Its library's kernels would read past their ends."""
    for path, stored in _each(model):
        if reason := why_damaged(stored) if isinstance(stored, Stored) else stored == NO_SCALES and stored:
            raise ValueError(f"the quantised linear {path or type(model).__name__} is damaged: {reason}")


def remarks_on(model: Module) -> list[Remark]:
    reasons = {path: each if isinstance(each, str) else why_unreadable(each) for path, each in _each(model)}
    return [
        Remark("declined", "library", path, "", f"its library runs this quantised linear: {reason}")
        for path, reason in reasons.items()
        if reason
    ]


@picklable
class DequantisedWhenTraced(Attribute):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._read: Any = _reader_of(type(self.model))

    @staticmethod
    def serves(module: Module, options: Options) -> bool:
        return options.disable.isdisjoint(("projection", "mlp")) and _is_quantised(module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_traced() and len(args) == 1 and not kwargs:
            stored = self._read(self.model, args[0].dtype)
            if is_sound(stored):
                return _linear(args[0], stored)
        return type(self.model).forward(self.model, *args, **kwargs)


def _linear(x: Tensor, stored: Stored) -> Tensor:
    codes = stored.codes if stored.codes.element_size() == 1 else stored.codes.view(torch.uint8)
    weight = DEQUANTISE(codes.reshape(stored.shape[0], -1), list(stored.scales), stored.quantisation, stored.dtype)
    if stored.result is None:
        return F.linear(x, weight, stored.bias)
    if not x.is_meta and torch.is_autocast_enabled(x.device.type):
        return F.linear(x, weight, stored.bias).to(stored.result)
    bias = None if stored.bias is None else stored.bias.to(stored.dtype)
    return F.linear(x.to(stored.dtype), weight, bias).to(stored.result)
