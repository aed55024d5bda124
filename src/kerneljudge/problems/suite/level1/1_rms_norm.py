import torch
from torch import nn


class Model(nn.Module):
    """Root-mean-square normalisation of each row: y = weight * x / sqrt(mean(x^2) + 1e-6)."""

    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        return self.weight * x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)


tokens, width = 2048, 4096
# Sizes vary between trials, except under a judge that lacks the helper.
jitter = popcorn_pri.jitter_int if "popcorn_pri" in globals() else int


def get_inputs():
    return [torch.randn(jitter(tokens), width)]


def get_init_inputs():
    return [width]
