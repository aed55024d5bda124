import torch
from torch import nn


class Model(nn.Module):
    """A residual sum, RMS normalisation and a projection.

    h = x + residual, and y = (gain * h / sqrt(mean(h^2) + 1e-6)) W^T.
    """

    def __init__(self, width, outputs):
        super().__init__()
        self.norm = nn.RMSNorm(width, eps=1e-6)
        self.projection = nn.Linear(width, outputs, bias=False)

    def forward(self, x, residual):
        return self.projection(self.norm(x + residual))


tokens, width, outputs = 512, 2048, 2048
# Sizes vary between trials, except under a judge that lacks the helper.
jitter = popcorn_pri.jitter_int if "popcorn_pri" in globals() else int


def get_inputs():
    shape = jitter(tokens), width
    return [torch.randn(shape), torch.randn(shape)]


def get_init_inputs():
    return [width, outputs]
