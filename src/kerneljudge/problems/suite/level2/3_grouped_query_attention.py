import math

import torch
from torch import nn


class Model(nn.Module):
    """Causal attention in which each group of query heads shares one head of keys and values.

    y[g, h] = softmax(q[g, h] k[g]^T / sqrt(d), over keys at or before the query) v[g].
    """

    def forward(self, q, k, v):
        length, head_dim = q.shape[-2:]
        scores = q @ k[:, None].mT / math.sqrt(head_dim)
        future = torch.ones(length, length, dtype=torch.bool, device=q.device).triu(1)
        return scores.masked_fill(future, -math.inf).softmax(-1) @ v[:, None]


groups, heads_per_group, length, head_dim = 4, 4, 640, 128
# Sizes vary between trials, except under a judge that lacks the helper.
jitter = popcorn_pri.jitter_int if "popcorn_pri" in globals() else int


def get_inputs():
    n = jitter(length)
    q = torch.randn(groups, heads_per_group, n, head_dim)
    return [q, torch.randn(groups, n, head_dim), torch.randn(groups, n, head_dim)]


def get_init_inputs():
    return []
