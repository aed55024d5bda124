import torch
from torch import nn
from torch.nn import functional


class Model(nn.Module):
    """Leapfrog steps of the acoustic wave equation in a varying medium, with u = 0 outside the grid.

    next = 2 u - previous + courant^2 (the sum of u's four neighbours - 4 u). It returns the last u.
    """

    def __init__(self, steps):
        super().__init__()
        self.steps = steps

    def forward(self, u, previous, courant):
        stiffness = courant.square()
        for _ in range(self.steps):
            p = functional.pad(u, (1, 1, 1, 1))
            curvature = p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:] - 4 * u
            u, previous = 2 * u - previous + stiffness * curvature, u
        return u


height, width, steps = 512, 768, 32
# Sizes vary between trials, except under a judge that lacks the helper.
jitter = popcorn_pri.jitter_int if "popcorn_pri" in globals() else int


def get_inputs():
    shape = jitter(height), jitter(width)
    u = torch.randn(shape)
    return [u, u + 0.1 * torch.randn(shape), 0.3 + 0.3 * torch.randn(shape).sigmoid()]


def get_init_inputs():
    return [steps]
