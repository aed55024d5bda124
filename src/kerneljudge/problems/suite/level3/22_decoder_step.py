import math

import torch
from torch import nn
from torch.nn import functional


class Model(nn.Module):
    """One new token for each sequence through a Llama-style layer, with caches of shape [batch, group, time, d].

    h = x + out(attention(norm(x))), and y = h + down(silu(gate(n)) * up(n)) with n = norm(h); both norms are RMS norms.
    Each query head attends, with scale 1 / sqrt(d), to its group's cache and to the new token. The caches stay
    unchanged.
    """

    def __init__(self, width, hidden, groups, head_dim):
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width, eps=1e-6), nn.RMSNorm(width, eps=1e-6)
        self.query, self.out = (nn.Linear(width, width, bias=False) for _ in range(2))
        self.key, self.value = (nn.Linear(width, groups * head_dim, bias=False) for _ in range(2))
        self.gate, self.up = (nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x, keys, values):
        batch, groups, _, head_dim = keys.shape
        normed = self.attention_norm(x)
        q, k, v = (layer(normed).view(batch, groups, -1, head_dim) for layer in (self.query, self.key, self.value))
        weights = (q @ torch.cat([keys, k], 2).mT / math.sqrt(head_dim)).softmax(-1)
        x = x + self.out((weights @ torch.cat([values, v], 2)).flatten(1))
        normed = self.mlp_norm(x)
        return x + self.down(functional.silu(self.gate(normed)) * self.up(normed))


sequences, length, width, hidden, groups, head_dim = 16, 512, 1024, 2816, 4, 64
# Sizes vary between trials, except under a judge that lacks the helper.
jitter = popcorn_pri.jitter_int if "popcorn_pri" in globals() else int


def get_inputs():
    batch, n = jitter(sequences), jitter(length)
    return [torch.randn(batch, width), *(torch.randn(batch, groups, n, head_dim) for _ in range(2))]


def get_init_inputs():
    return [width, hidden, groups, head_dim]
