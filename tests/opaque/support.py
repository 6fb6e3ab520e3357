"""Tensor subclasses that fxfuse knows nothing about, and other libraries' quantised linears."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_map_only

from testbed.models import randomise

aten = torch.ops.aten


class Scaled(torch.Tensor):
    """A wrapper that stands for `values * factor`. Its views stay wrappers, and any other result is plain."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values, factor=0.5):
        layout = {"strides": values.stride(), "dtype": values.dtype, "device": values.device}
        return torch.Tensor._make_wrapper_subclass(cls, values.shape, **layout)

    def __init__(self, values, factor=0.5):
        self.values_, self.factor = values, factor

    def __repr__(self):
        return f"{type(self).__name__}({self.values_}, {self.factor})"

    def __tensor_flatten__(self):
        return ["values_"], (type(self), self.factor)

    @staticmethod
    def __tensor_unflatten__(inner, context, size, stride):
        return context[0](inner["values_"], context[1])

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        first, kwargs = args[0], kwargs or {}
        if op in (aten.detach.default, aten.t.default, aten.clone.default):
            return return_and_correct_aliasing(op, args, kwargs, cls(op(first.values_), first.factor))
        if op is aten.mul_.Tensor and isinstance(first, cls):
            first.values_.mul_(args[1])
            return first
        args, kwargs = tree_map_only(cls, lambda each: each.values_ * each.factor, (args, kwargs))
        return cls.result(op, op(*args, **kwargs))

    @classmethod
    def result(cls, op, plain):
        return plain


class Spreading(Scaled):
    """Each result is a wrapper too."""

    @classmethod
    def result(cls, op, plain):
        return tree_map_only(torch.Tensor, lambda each: cls(each, 1.0), plain)


class ScaledWithOwnLinear(Scaled):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is F.linear:
            return F.linear(args[0], args[1].values_).tanh()
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **(kwargs or {}))


class Tagged(torch.Tensor):
    """Holds its own data, and each result has its class."""


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **(kwargs or {}))
        return result * 2 if function is F.linear else result


class OwnParameter(nn.Parameter):
    pass


class Hiding(torch.Tensor):
    """A wrapper with no `__tensor_flatten__`, at which Dynamo breaks the graph."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        return torch.Tensor._make_wrapper_subclass(cls, held.shape, dtype=held.dtype, device=held.device)

    def __init__(self, held):
        self.held = held

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda each: each.held * 2, (args, kwargs or {}))
        return op(*args, **kwargs)


def with_weight(make, trains=False):
    """Returns a function that gives a linear `make(weight)` as its weight."""

    def convert(linear):
        weight = make(linear.weight.detach()).requires_grad_(trains)
        weight._is_param = True  # what `nn.Parameter` does to a subclass, if its `detach` keeps the class
        linear.weight = weight
        return linear

    return convert


def with_torchao(config):
    def convert(linear):
        from torchao import quantization

        quantization.quantize_(linear, getattr(quantization, config)())
        return linear

    return convert


def with_bitsandbytes(kind, **settings):
    def convert(linear):
        import bitsandbytes

        made = getattr(bitsandbytes.nn, kind)(
            linear.in_features, linear.out_features, linear.bias is not None, **settings
        )
        made.load_state_dict(linear.state_dict())
        return made.to(linear.weight.device).eval()

    return convert


def llm_int8(threshold):
    return with_bitsandbytes("Linear8bitLt", has_fp16_weights=False, threshold=threshold)


class Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.k, self.q, self.v, self.out = (nn.Linear(width, width) for _ in range(4))

    def forward(self, x):
        normed = self.norm(x)
        heads = (x.shape[0], x.shape[1], 2, -1)
        k, q, v = (each(normed).view(heads).transpose(1, 2) for each in (self.k, self.q, self.v))
        return x + self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


def stack(*converts, width=32, device="cpu"):
    """One layer for each function, which replaces the linear `q`. That runs between its two siblings."""
    torch.manual_seed(0)
    model = randomise(nn.Sequential(*(Layer(width) for _ in converts)).eval()).to(device)
    for layer, convert in zip(model, converts, strict=True):
        layer.q = convert(layer.q) if convert else layer.q
    return model


def remarks_of(report, rule):
    return [(remark.module, remark.reason) for remark in report.remarks if remark.rule == rule]
