import math

import torch
from torch import nn


class Model(nn.Module):
    """Causal attention over the last `window` positions, with capped scores and a learned sink for each head.

    s = 30 tanh(q k^T / (30 sqrt(d))), and y[i] = sum_j exp(s[i, j]) v[j] / (exp(sink) + sum_j exp(s[i, j])),
    both sums over i - window < j <= i.
    """

    def __init__(self, heads, window):
        super().__init__()
        self.window = window
        self.sinks = nn.Parameter(torch.randn(heads))

    def forward(self, q, k, v):
        length, head_dim = q.shape[-2:]
        scores = 30 * torch.tanh(q @ k.mT / (30 * math.sqrt(head_dim)))
        seen = torch.ones(length, length, dtype=torch.bool, device=q.device).tril().triu(1 - self.window)
        sinks = self.sinks[:, None, None].expand(-1, length, 1)
        return torch.cat([scores.masked_fill(~seen, -math.inf), sinks], -1).softmax(-1)[..., :-1] @ v


heads, length, head_dim, window = 8, 896, 64, 128
# Sizes vary between trials, except under a judge that lacks the helper.
jitter = popcorn_pri.jitter_int if "popcorn_pri" in globals() else int


def get_inputs():
    n = jitter(length)
    return [torch.randn(heads, n, head_dim) for _ in range(3)]


def get_init_inputs():
    return [heads, window]
