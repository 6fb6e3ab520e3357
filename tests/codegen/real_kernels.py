"""The ops of the reference models at their real widths, with their tensors on the meta device."""

import functools
import math
from dataclasses import dataclass, replace

import peft
import torch
import transformers

from fxfuse.codegen.kernel import Spec, kernel_for
from fxfuse.frontend.analysis import analyse
from fxfuse.options import Options
from testbed import models

# Primes that divide no width of a model, so that they can be told in any size or stride.
BATCH, LENGTH, SLOTS = 13, 19, 23


@dataclass(frozen=True)
class Kernel:
    spec: Spec
    tensors: tuple[torch.Tensor, ...]

    def __str__(self):
        return f"{self.spec.skeleton} on {', '.join('x'.join(map(str, tensor.shape)) for tensor in self.tensors)}"

    def resized(self, batch, length, slots=SLOTS):
        def scaled(number):
            for old, new in ((BATCH, batch), (LENGTH, length), (SLOTS, slots)):
                number, power = _without(number, old)
                yield new**power
            yield number

        def like(tensor):
            shape, strides = ([math.prod(scaled(n)) for n in numbers] for numbers in (tensor.shape, tensor.stride()))
            return torch.empty_strided(shape, strides, dtype=tensor.dtype, device="meta")

        return Kernel(self.spec, tuple(map(like, self.tensors)))


@functools.cache
def kernels_of(name, dtype, attention=None, padded=True, batch=BATCH, length=LENGTH, slots=None, precision=None):
    """With `slots`, the model writes a static cache. One token then gets a 4-D mask, as `generate` passes it."""
    with torch.device("meta"):
        model = models.build(name, tiny=False, layers=1, attention=attention).to(dtype)
    inputs = models.padded_batch(model, batch, length)
    if not padded:
        del inputs["attention_mask"]
    if slots:
        config = model.config
        heads = config.num_attention_heads
        size = getattr(config, "head_dim", config.hidden_size // heads)
        inputs["past_key_values"] = cache = transformers.StaticCache(config, max_cache_len=slots)
        cache.early_initialization(batch, getattr(config, "num_key_value_heads", heads), size, dtype, "cpu")
        inputs["logits_to_keep"] = 1
        if length == 1:
            held = dtype if config._attn_implementation == "eager" else torch.bool
            inputs["attention_mask"] = torch.empty(batch, 1, 1, slots, dtype=held, device="meta")
    return _analysed(model, inputs, precision)


@functools.cache
def adapted_kernels(name, batch, length, rank, dropout=0.0, in_fp32=True, precision=None, dtype=torch.bfloat16):
    """The matmuls that have adapters, with one on every linear of a layer."""
    config = peft.LoraConfig(r=rank, target_modules="all-linear", lora_dropout=dropout)
    with torch.device("meta"):
        model = models.build(name, tiny=False, layers=1).to(dtype)
        model = peft.get_peft_model(model, config, autocast_adapter_dtype=in_fp32).train(bool(dropout))
    inputs = {"input_ids": models.padded_batch(model, batch, length)["input_ids"], "use_cache": False}
    return [each for each in _analysed(model, inputs, precision) if getattr(each.spec, "adapters", ())]


def _analysed(model, inputs, precision):
    found = analyse(model, (), inputs, Options(kernels="triton", precision=precision, strict=True))
    distinct = {(use.op.spec, *((t.shape, t.stride()) for t in use.tensors)): use for use in found.uses}
    return [Kernel(use.op.spec, use.tensors) for use in distinct.values()]


def in_training(kernels, recipe=None):
    """The kernels of both directions, where every tensor but a mask or a table needs a gradient.

    Beside adapters, the base weights and the scales are frozen.
    """
    found = []

    def run(spec, tensors):
        found.append(Kernel(spec, tuple(tensor.detach() for tensor in tensors)))
        return spec.allocate(tensors)

    for kernel in kernels:
        count = {"attention": 3, "heads": 1}.get(kernel.spec.skeleton, len(kernel.tensors))
        tensors = [t.detach().requires_grad_(i < count and t.is_floating_point()) for i, t in enumerate(kernel.tensors)]
        if getattr(kernel.spec, "adapters", ()):
            for tensor in [
                *(each.weight for each in kernel.spec.linears(tensors)),
                *(t for t in tensors if t.dim() < 2),
            ]:
                tensor.requires_grad_(False)
        spec = replace(kernel.spec, recipe=recipe) if recipe and kernel.spec.skeleton == "matmul" else kernel.spec
        outputs = kernel_for(spec).differentiable(run, tensors)
        torch.autograd.backward(outputs, list(map(torch.empty_like, outputs)))
    return found


def _without(number, prime):
    power = 0
    while number and number % prime == 0:
        number, power = number // prime, power + 1
    return number, power
