import math

import torch
from torch import nn
from torch.nn import functional


class Model(nn.Module):
    """A short depthwise causal convolution with a gate, as in state-space blocks.

    y[b, t, c] = silu(bias[c] + sum_k weight[k, c] x[b, t - taps + 1 + k, c]) * gate[b, t, c], with x = 0 before t = 0.
    """

    def __init__(self, width, taps):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(taps, width) / math.sqrt(taps))
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, x, gate):
        padded = functional.pad(x, (0, 0, len(self.weight) - 1, 0))
        total = self.bias
        for k, tap in enumerate(self.weight):
            total = torch.addcmul(total, tap, padded[:, k : k + x.shape[1]])
        return functional.silu(total) * gate


batch, length, width, taps = 4, 768, 1536, 4
# Sizes vary between trials, except under a judge that lacks the helper.
jitter = popcorn_pri.jitter_int if "popcorn_pri" in globals() else int


def get_inputs():
    n = jitter(length)
    return [torch.randn(batch, n, width) for _ in range(2)]


def get_init_inputs():
    return [width, taps]
