import torch
from torch import nn


class Model(nn.Module):
    """The eighth-order (25-point) finite-difference Laplacian on a periodic grid of unit spacing.

    y = 3 c[0] u + the sum over axes and k = 1..4 of c[k] (u shifted by k + u shifted by -k).
    """

    def forward(self, u):
        c = (-205 / 72, 8 / 5, -1 / 5, 8 / 315, -1 / 560)
        y = 3 * c[0] * u
        for axis in range(3):
            for k in range(1, 5):
                y = y + c[k] * (u.roll(k, axis) + u.roll(-k, axis))
        return y


depth, height, width = 96, 128, 160
# Sizes vary between trials, except under a judge that lacks the helper.
jitter = popcorn_pri.jitter_int if "popcorn_pri" in globals() else int


def get_inputs():
    return [torch.randn(jitter(depth), jitter(height), jitter(width))]


def get_init_inputs():
    return []
