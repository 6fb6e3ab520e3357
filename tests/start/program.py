"""Usage: python program.py CHANGE...

Runs each changed copy of the model in `model.py` of the working directory, and prints what that took as JSON.
"""

import contextlib
import copy
import json
import logging
import math
import os
import sys
from unittest import mock

import torch
from torch.utils.flop_counter import FlopCounterMode

import fxfuse
from fxfuse import compat
from fxfuse.runtime.schedules import launches
from tests.support import assert_same

sys.path.insert(0, "")
import model as source


def negates(module, args, output):
    return -output


def doubles(module, args, output):
    return 2 * output


def unchanged(model):
    return contextlib.nullcontext()


def other_weights(model):
    model.layers[0].up.weight.data.neg_()
    return contextlib.nullcontext()


@contextlib.contextmanager
def other_default(model):
    before, source.Layer.mix.__defaults__ = source.Layer.mix.__defaults__, (0.25,)
    yield
    source.Layer.mix.__defaults__ = before


def hooked(hook):
    return lambda model: model.layers[1].up.register_forward_hook(hook)


CHANGES = {
    "nothing": unchanged,
    "weights": other_weights,
    "size": unchanged,
    "config": lambda model: mock.patch.object(model.config, "scale", 3.0),
    "one layer": lambda model: mock.patch.object(model.layers[2].norm, "eps", 5.0),
    "global": lambda model: mock.patch.object(source, "OFFSET", 2.0),
    "function": lambda model: mock.patch.object(source, "activate", torch.sin),
    "method": lambda model: mock.patch.object(source.Layer, "mix", lambda self, x, y: x - y),
    "torch's method": lambda model: mock.patch.object(torch.nn.LayerNorm, "forward", lambda self, x: x),
    "constant result": lambda model: mock.patch.dict(source.SETTINGS, negate=True),
    "environment": lambda model: mock.patch.dict(os.environ, FACTOR_OF_THE_TEST="3"),
    "module attribute": lambda model: mock.patch.object(math, "extra", 4.0, create=True),
    "default": other_default,
    "class attribute": lambda model: mock.patch.object(source.Config, "unit", 5.0),
    "hook": hooked(negates),
    "another hook": hooked(doubles),
    "option": unchanged,
    "version": lambda model: mock.patch.object(compat, "__version__", "99.0"),
    "strides": unchanged,
    "autocast": lambda model: torch.autocast("cpu", torch.bfloat16),
    "later": unchanged,
    "dispatch mode": unchanged,
}


def run(change):
    torch.manual_seed(0)
    theirs = source.Model().eval()
    ours = copy.deepcopy(theirs)
    x = torch.randn(7 if change == "size" else 3, 8)
    x = x.t().contiguous().t() if change == "strides" else x
    with CHANGES[change](theirs), CHANGES[change](ours), torch.no_grad(), launches() as launched:
        fxfuse.optimize(ours, kernels="triton", strict=True, disable=["norm"] * (change == "option"))
        outputs = ours(x), theirs(x)
        torch.testing.assert_close(*outputs, **dict.fromkeys(("atol", "rtol"), 0.1 if change == "autocast" else 1e-4))
        report = fxfuse.report(ours)
        if change == "later":  # the stored guards see a change too
            for model in (ours, theirs):
                model.layers[2].norm.eps = 5.0
            assert_same(ours(x), theirs(x))
        if change == "dispatch mode":
            with FlopCounterMode(display=False) as counter:
                assert_same(ours(x), outputs[1])
            assert counter.get_total_flops()
    rules = sorted({remark.rule for remark in report.remarks if remark.kind == "fused"})
    return {"phases": list(report.seconds), "launches": len(launched), "rules": rules, "sum": outputs[0].sum().item()}


if __name__ == "__main__":
    logging.basicConfig()
    logging.getLogger("fxfuse").setLevel(logging.INFO)
    print(json.dumps({change: run(change) for change in sys.argv[1:]}))
