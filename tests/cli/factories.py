"""What users pass as file.py:factory."""

import sys

import torch
import transformers
from torch import nn

from tests.integrations.configs import SETTINGS


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(16), nn.Linear(16, 32), nn.Linear(32, 16)

    def forward(self, x, gain=1.0):
        return x * gain + self.down(self.up(self.norm(x)).relu())


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.after = nn.Linear(16, 16), nn.Linear(16, 16)
        self.unregistered = torch.ones(16)

    def forward(self, x):
        x = self.before(x) * self.unregistered
        return self.after(x if x.sum() > 0 else -x)


class Unfaithful(Block):
    def forward(self, x):
        return super().forward(x) + torch.compiler.is_compiling()


class Layer(nn.Module):
    """Its softmax runs over the queries, so its attention is a miss."""

    def __init__(self):
        super().__init__()
        self.qkv, self.mlp = nn.Linear(16, 48), Block()

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, -1)
        return self.mlp((q @ k.mT).softmax(-2) @ v)


class Stack(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers, self.head = nn.ModuleList(layers), nn.Linear(16, 4)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


class Skipping(Block):
    @torch.compiler.disable
    def hidden(self, x):
        return self.down(x)

    def forward(self, x):
        return self.hidden(self.up(self.norm(x)))


MARKUP = "</script><script>alert('run')</script>[bold]x[/red]\n:smile: \"q' \\N &amp; \x1b[0m"


def rows(width=16):
    return torch.randn(2, 5, width)


def block():
    print("a factory may print")
    return Block(), rows()


def with_args():
    return Block(), (rows(), 2.0)


def with_kwargs():
    return Block(), {"x": rows()}


def with_both():
    return Block(), [rows()], {"gain": 2.0}


def bare_transformer():
    return transformers.GPT2Model(transformers.GPT2Config(**SETTINGS["gpt2"]))


def named_like_markup():
    model = nn.Sequential()
    model.add_module(MARKUP, nn.Linear(16, 16))
    return model, rows()


def stack():
    return Stack(Layer() for _ in range(3)), rows()


def blocks():
    return Stack(Block() for _ in range(2)), rows()


def with_an_idle_tower():
    model, x = blocks()
    model.tower = Stack([Block()])
    return model, x


def one_block_three_times():
    return Stack([Block()] * 3), rows()


def breaks_in_each_layer():
    return Stack(Skipping() for _ in range(3)), rows()


def skipping():
    return Skipping(), rows()


def branching():
    return Branching(), rows()


def branching_on_meta():
    with torch.device("meta"):
        return branching()


def unfaithful():
    return Unfaithful(), rows()


def nothing_to_fuse():
    return nn.Identity(), rows()


def wrong_width():
    return nn.Linear(16, 16), rows(15)


def no_inputs():
    return Block()


def swapped():
    return rows(), Block()


def raising():
    raise OSError("no [weights]\nhere")


def exiting():
    sys.exit(0)
