import torch
from torch import nn
from torch.nn import functional


class Model(nn.Module):
    """One multigrid V-cycle for A u = b on a periodic grid, where A u is 4 u less the four neighbours.

    Each level smooths twice with u = u + 0.2 (b - A u). Above the coarsest, it then sums the residual over 2 x 2 cells,
    solves for a correction from 0 on that grid, adds each of its values to the four cells, and smooths twice more.
    """

    def __init__(self, levels):
        super().__init__()
        self.levels = levels

    def residual(self, u, b):
        return b - 4 * u + u.roll(1, 0) + u.roll(-1, 0) + u.roll(1, 1) + u.roll(-1, 1)

    def smooth(self, u, b):
        for _ in range(2):
            u = u + 0.2 * self.residual(u, b)
        return u

    def cycle(self, u, b, levels):
        u = self.smooth(u, b)
        if levels == 1:
            return u
        coarse = 4 * functional.avg_pool2d(self.residual(u, b)[None], 2)[0]
        correction = self.cycle(torch.zeros_like(coarse), coarse, levels - 1)
        return self.smooth(u + correction.repeat_interleave(2, 0).repeat_interleave(2, 1), b)

    def forward(self, u, b):
        return self.cycle(u, b, self.levels)


coarsest_height, coarsest_width, levels = 48, 64, 5
# Sizes vary between trials, except under a judge that lacks the helper.
jitter = popcorn_pri.jitter_int if "popcorn_pri" in globals() else int


def get_inputs():
    shape = jitter(coarsest_height) << (levels - 1), jitter(coarsest_width) << (levels - 1)
    return [torch.randn(shape), 0.1 * torch.randn(shape)]


def get_init_inputs():
    return [levels]
