import math

import torch
from torch import nn


class Model(nn.Module):
    """A linear layer with a low-rank adapter chosen for each token.

    y[t] = W x[t] + 2 up[a] down[a] x[t], a = adapter[t].
    """

    def __init__(self, width, adapters, rank):
        super().__init__()
        self.base = nn.Linear(width, width, bias=False)
        self.down = nn.Parameter(torch.randn(adapters, rank, width) / math.sqrt(width))
        self.up = nn.Parameter(0.05 * torch.randn(adapters, width, rank))

    def forward(self, x, adapter):
        return self.base(x) + 2 * (self.up[adapter.long()] @ (self.down[adapter.long()] @ x[..., None]))[..., 0]


tokens, width, adapters, rank = 256, 2048, 32, 16
# Sizes vary between trials, except under a judge that lacks the helper.
jitter = popcorn_pri.jitter_int if "popcorn_pri" in globals() else int


def get_inputs():
    count = jitter(tokens)
    return [torch.randn(count, width), torch.randint(adapters, (count,), dtype=torch.int32)]


def get_init_inputs():
    return [width, adapters, rank]
