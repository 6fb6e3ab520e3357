"""The least time that a job can take: its work, counted from shapes, at the rates that the device is seen to reach."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from benchmarks.bench import Bench
from benchmarks.workloads import Workload
from fxfuse.codegen.experts.spec import ExpertsSpec
from fxfuse.codegen.kernel import Spec
from fxfuse.inspection.timing import time_interleaved
from testbed.calls import extent

_REPEATS = 10  # in one timed call, so that the launch and the wait do not count


@dataclass(frozen=True)
class Work:
    flops: float = 0.0
    bytes: float = 0.0

    def __add__(self, other: Work) -> Work:
        return Work(self.flops + other.flops, self.bytes + other.bytes)


@dataclass(frozen=True)
class Ceilings:
    flops_per_s: float
    bytes_per_s: float

    def floor(self, work: Work) -> dict[str, Any]:
        ms = {"memory": 1e3 * work.bytes / self.bytes_per_s, "compute": 1e3 * work.flops / self.flops_per_s}
        bound = max(ms, key=ms.__getitem__)
        return {"floor_ms": ms[bound], "bound": bound}


def measure_ceilings(bench: Bench) -> Ceilings:
    """A large bf16 product of random numbers, and a copy far larger than L2, counting bytes read and written."""
    side = 32 if bench.tiny else 8192
    a, b = torch.randn(2, side, side, dtype=torch.bfloat16, device=bench.device)
    source, copy = torch.randn(2, 8, side, side, dtype=torch.bfloat16, device=bench.device)
    runs = {
        "product": lambda: [a @ b for _ in range(_REPEATS)],
        "copy": lambda: [copy.copy_(source) for _ in range(_REPEATS)],
    }
    product_s, copy_s = (t.median_ms / 1e3 / _REPEATS for t in time_interleaved(runs, bench.device, rounds=5).values())
    return Ceilings(2 * side**3 / product_s, 2 * source.nbytes / copy_s)


def model_work(model: Any, workload: Workload, inputs: dict[str, Any]) -> Work:
    """Of one forward pass, or of the average decode step: the products, and attention to the keys that count.

    The bytes are the weights that are read and the live cache alone, since activations need not leave the chip.
    """
    if workload.new_tokens:
        inputs = {"input_ids": inputs["input_ids"][:, -1:], "use_cache": False}
    products: list[Work] = []
    wanted = 1.0 if workload.padded_outputs else sum(workload.lengths) / (workload.batch * workload.length)

    def count(module: Any, _: Any, output: Tensor) -> None:
        columns = output.shape[1 if isinstance(module, nn.Conv2d) else -1]
        products.append(Work(2 * wanted * output.numel() / columns * module.weight.numel(), module.weight.nbytes))

    def count_experts(module: Any, args: Any, _: Tensor) -> None:
        products.extend(_chosen(each, args[1]) for each in _stacks(module))

    hooks = [m.register_forward_hook(count) for m in model.modules() if isinstance(m, nn.Linear | nn.Conv2d | Conv1D)]
    hooks += [m.register_forward_hook(count_experts) for m in model.modules() if _stacks(m)]
    try:
        model(**inputs)
    finally:
        for hook in hooks:
            hook.remove()
    return sum([*products, *_attention(model, workload)], Work())


def _stacks(module: nn.Module) -> list[Tensor]:
    return [each for each in module.parameters(recurse=False) if each.dim() == 3 and hasattr(module, "num_experts")]


def _chosen(stack: Tensor, ids: Tensor) -> Work:
    """A call reads only the weights of the experts that its tokens have chosen."""
    return Work(2 * ids.numel() * stack[0].numel(), len(ids.unique()) * stack[0].nbytes)


def _attention(model: Any, workload: Workload) -> Iterator[Work]:
    vision, lengths = getattr(model.config, "vision_config", None), workload.lengths
    if workload.new_tokens:
        pairs = sum(length + workload.new_tokens / 2 for length in lengths)
    elif model.can_generate() or vision:
        pairs = sum(length * (length + 1) / 2 for length in lengths)
    else:
        pairs = sum(length * (workload.length if workload.padded_outputs else length) for length in lengths)
    text = model.config.get_text_config()
    cached = (
        text.hidden_size * getattr(text, "num_key_value_heads", text.num_attention_heads) / text.num_attention_heads
    )
    cache_bytes = 2 * pairs * cached * model.dtype.itemsize if workload.new_tokens else 0
    yield Work(4 * pairs * text.hidden_size * text.num_hidden_layers, cache_bytes * text.num_hidden_layers)
    if vision:
        patches = (vision.image_size // vision.patch_size) ** 2 + 1
        yield Work(4 * workload.batch * patches**2 * vision.hidden_size * vision.num_hidden_layers)


def kernel_work(spec: Spec, tensors: Sequence[Tensor]) -> Work:
    """Of one op: each tensor moved once, and the products. An attention counts only the keys inside its spans."""
    flops = sum(2 * each.x.shape[:-1].numel() * each.weight.numel() for each in spec.linears(tensors))
    work = Work(flops, sum(map(_bytes, spec.allocate(tensors))))
    if isinstance(spec, ExpertsSpec):
        ids, stacks = tensors[1], [stack.weight for stack in spec.split(tensors).stacks]
        return sum((_chosen(each, ids) for each in stacks), work + Work(bytes=_bytes(tensors[0])))
    if (parts := spec.attention(tensors)) is None:
        return work + Work(bytes=sum(map(_bytes, tensors)))
    queries, keys = parts.q.shape[-2], parts.k.shape[-2]
    seen = parts.k.new_ones((queries, keys), dtype=torch.bool)
    seen = seen.tril() if parts.causal else seen
    seen = seen if parts.spans is None else seen & spanned_keys(parts.spans, keys)
    pairs = tensors[0].shape[:-1].numel() * keys * seen.float().mean().item()
    cache = (_bytes(parts.k) + _bytes(parts.v)) * seen.any(-2).float().mean().item()
    others = sum(map(_bytes, [parts.q, *parts.others]))
    return work + Work(2 * pairs * (parts.k.shape[-1] + parts.v.shape[-1]), cache + others)


def spanned_keys(spans: Tensor, keys: int) -> Tensor:
    index = torch.arange(keys, device=spans.device)
    return (spans[..., :1] <= index) & (index < spans[..., 1:2])


def _bytes(tensor: Tensor) -> int:
    """A broadcast tensor has fewer than it shows, and a slice fewer than it spans."""
    return min(tensor.numel(), extent(tensor.shape, tensor.stride())) * tensor.element_size()
