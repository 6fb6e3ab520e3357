"""Each module is one step from a pattern. A comment with its name marks the line to blame."""

import torch
import torch.nn.functional as F
from torch import nn

SIZE = 8


class ReturnsProbabilities(nn.Module):
    def forward(self, q, k, v):
        probabilities = (q @ k.mT).softmax(-1)  # ReturnsProbabilities
        return probabilities @ v, probabilities


class ReturnsScores(nn.Module):
    def forward(self, q, k, v):
        scores = q @ k.mT
        probabilities = scores.softmax(-1)  # ReturnsScores
        return probabilities @ v, scores


class SoftmaxOverQueries(nn.Module):
    def forward(self, q, k, v):
        scores = q @ k.mT
        probabilities = scores.softmax(-2)  # SoftmaxOverQueries
        return probabilities @ v


class UnshiftedSoftmax(nn.Module):
    def forward(self, q, k, v):
        weights = (q @ k.mT).exp()  # UnshiftedSoftmax
        return weights @ v / weights.sum(-1, keepdim=True)


class TotalDropout(nn.Module):
    def forward(self, q, k, v):
        probabilities = (q @ k.mT).softmax(-1)
        kept = F.dropout(probabilities, 1.0)  # TotalDropout
        return kept @ v


class WideHeads(nn.Module):
    def forward(self, q, k, v):
        q, k, v = (each.repeat(1, 1, 1, 512) for each in (q, k, v))
        return F.scaled_dot_product_attention(q, k, v)  # WideHeads


class DoubleLinear(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(SIZE, SIZE, dtype=torch.float64)

    def forward(self, x, *_):
        x = x.double()
        return self.inner(x)  # DoubleLinear


class NormOverTwoAxes(nn.Module):
    def forward(self, x, *_):
        return F.layer_norm(x, (SIZE, SIZE))  # NormOverTwoAxes


class NormOverTokens(nn.Module):
    def forward(self, x, *_):
        moment = x.square().mean((-2, -1), keepdim=True)  # NormOverTokens
        return x * torch.rsqrt(moment + 1e-6)


class NormOfAnother(nn.Module):
    def forward(self, x, y, _):
        scale = torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)
        return y * scale  # NormOfAnother


class WideNorm(nn.Module):
    def forward(self, x, *_):
        x = x[0, 0].repeat(1, 2**14)
        return F.rms_norm(x, x.shape[-1:])  # WideNorm


class All(nn.ModuleDict):
    def forward(self, *inputs):
        return [part(*(each + number for each in inputs)) for number, part in enumerate(self.values())]


def build():
    parts = [each for each in globals().values() if isinstance(each, type) and each is not All]
    return All({part.__name__: part() for part in parts}), tuple(torch.randn(3, *[SIZE] * 4))
