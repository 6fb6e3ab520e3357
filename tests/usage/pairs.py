"""An optimised model beside its untouched twin."""

import copy
from collections import Counter

import torch
from torch import nn

import fxfuse
from fxfuse.runtime.schedules import launches
from testbed.models import randomise
from tests.support import STRICT, assert_same


class Pair:
    def __init__(self, model, **options):
        self.theirs, self.ours = model, fxfuse.optimize(copy.deepcopy(model), **STRICT | options)

    @property
    def graphs(self):
        return fxfuse.report(self.ours).graphs

    def change(self, edit):
        """Edits both alike, and returns what `edit` does for each."""
        return [_seeded(edit, model) for model in (self.ours, self.theirs)]

    def check(self, use):
        """`use(model)` gives the same for both, and runs generated kernels. Returns their launches."""
        with torch.no_grad():
            self.expected = _seeded(use, self.theirs)
            with launches() as self.launched:
                self.actual = _seeded(use, self.ours)
        assert_same(self.actual, self.expected)
        assert self.launched
        return Counter(launch.spec.skeleton for launch in self.launched)


def _seeded(function, model):
    torch.manual_seed(1)
    return function(model)


def mlp():
    """Two launches, and a fraction of a transformer's time to compile."""
    layers = nn.LayerNorm(8), nn.Linear(8, 16), nn.GELU(), nn.Dropout(0.5), nn.Linear(16, 8)
    return randomise(nn.Sequential(*layers)).eval()


def rows(model, count=3):
    weight = model[1].weight
    return model(torch.linspace(-2, 3, count * 8).sin().view(count, 8).to(weight.dtype))


def unfused_reasons(model):
    return [(remark.kind, remark.reason) for remark in fxfuse.report(model).remarks if remark.rule == "graph"]
