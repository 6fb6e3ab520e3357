"""Runs a module untouched and optimised, and records what ran."""

import copy
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import fxfuse
from fxfuse.runtime.accuracy import compare, in_fp32
from fxfuse.runtime.schedules import launches

STRICT = {"kernels": "triton", "compiler": "eager", "strict": True}
# What a linear, a norm or an attention comes down to when torch runs it.
HEAVY = {
    *("linear", "addmm", "mm", "bmm", "baddbmm", "matmul", "einsum", "softmax", "scaled_dot_product_attention"),
    *("layer_norm", "rms_norm", "mean", "var", "std", "rsqrt"),
}
VIEWS = {
    *(
        "view",
        "reshape",
        "_reshape_alias",
        "_unsafe_view",
        "permute",
        "transpose",
        "t",
        "slice",
        "as_strided",
        "expand",
    ),
    *("unsqueeze", "split", "chunk", "narrow", "select", "unbind", "flatten", "unflatten", "alias", "contiguous"),
    *("squeeze", "sym_size"),
}


def swept(*values, **settings):
    """A case that only `make sweep` runs."""
    return pytest.param(*values, marks=pytest.mark.sweep, **settings)


class Block(torch.nn.Module):
    """`function(self, *inputs)` with random parameters of the given shapes."""

    def __init__(self, function, **shapes):
        super().__init__()
        self.function = function
        for name, shape in shapes.items():
            self.register_parameter(name, torch.nn.Parameter(torch.randn(shape) * (0.3 if len(shape) > 1 else 1.0)))

    def forward(self, *inputs):
        return self.function(self, *inputs)


@dataclass
class Ran:
    output: object
    kernels: Counter  # launches of generated kernels, by skeleton
    trace: profile  # read on demand, since that is slow if the call compiled
    remarks: list

    @cached_property
    def torch_ops(self):
        """ATen calls outside the generated kernels."""
        events = (event for event in self.trace.events() if event.name.startswith("aten::") and _is_outermost(event))
        return Counter(event.name.removeprefix("aten::") for event in events)

    @property
    def summaries(self):
        """Of masks."""
        return sum(event.name.startswith("fxfuse::spans") for event in self.trace.events())

    @property
    def heavy(self):
        return {op: count for op, count in self.torch_ops.items() if op in HEAVY}

    @property
    def work(self):
        return {op: count for op, count in self.torch_ops.items() if op not in VIEWS}

    def reasons(self, *kinds):
        return " | ".join(remark.reason for remark in self.remarks if remark.kind in kinds)


def observe(function, *args, **kwargs):
    with torch.no_grad(), launches() as launched, profile(activities=[ProfilerActivity.CPU]) as trace:
        output = function(*args, **kwargs)
    return Ran(output, Counter(launch.spec.skeleton for launch in launched), trace, [])


def _is_outermost(event):
    parent = event.cpu_parent
    return parent is None or (not parent.name.startswith(("aten::", "fxfuse::")) and _is_outermost(parent))


def assert_same(actual, untouched, exact=None):
    comparisons = compare(actual, untouched, exact)
    assert comparisons
    assert [comparison for comparison in comparisons if not comparison.passed] == []


def check(model, *args, options=None, half=None, **kwargs):
    """Asserts the same outputs, and the same writes to the inputs."""
    half = any(p.element_size() == 2 for p in model.parameters()) if half is None else half
    theirs, first, ours = (copy.deepcopy((args, kwargs)) for _ in range(3))
    with torch.no_grad():
        with torch.autocast("cpu", enabled=False):
            exact = in_fp32(model, *copy.deepcopy((args, kwargs))) if half else None
        untouched = model(*theirs[0], **theirs[1])
        fxfuse.optimize(model, **STRICT | (options or {}))
        model(*first[0], **first[1])
    ran = observe(model, *ours[0], **ours[1])
    assert_same(ran.output, untouched, exact)
    if not half:
        assert_same(ours, theirs)
    ran.remarks = fxfuse.report(model).remarks
    return ran
