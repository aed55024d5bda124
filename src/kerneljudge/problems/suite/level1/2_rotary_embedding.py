import torch
from torch import nn


class Model(nn.Module):
    """Rotary position embedding of x[token, head, :], whose two halves are a and b.

    y = (a cos t - b sin t, b cos t + a sin t), with t[i] = position * 10000^(-2i / head_dim) read from tables.
    """

    def __init__(self, head_dim, longest_context):
        super().__init__()
        frequencies = 10000.0 ** (-torch.arange(0, head_dim, 2, dtype=torch.float64) / head_dim)
        angles = torch.arange(longest_context)[:, None] * frequencies
        self.register_buffer("cos", angles.cos().float())
        self.register_buffer("sin", angles.sin().float())

    def forward(self, x, positions):
        cos, sin = self.cos[positions.long(), None], self.sin[positions.long(), None]
        a, b = x.chunk(2, -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


tokens, heads, head_dim, longest_context = 2048, 32, 128, 8192
# Sizes vary between trials, except under a judge that lacks the helper.
jitter = popcorn_pri.jitter_int if "popcorn_pri" in globals() else int


def get_inputs():
    count = jitter(tokens)
    return [torch.randn(count, heads, head_dim), torch.randint(longest_context, (count,), dtype=torch.int32)]


def get_init_inputs():
    return [head_dim, longest_context]
