import torch
from torch import nn


class Model(nn.Module):
    """Cloud-in-cell deposition of particles on a periodic square grid of unit spacing.

    A particle at (x, y) adds charge * (1 - |x - i|) * (1 - |y - j|) to each of the four nodes (i, j) around it.
    """

    def __init__(self, cells):
        super().__init__()
        self.cells = cells

    def forward(self, positions, charges):
        corner = positions.floor()
        fraction, corner = positions - corner, corner.long()
        shares = (1 - fraction, fraction)
        grid = charges.new_zeros(self.cells**2)
        for di in (0, 1):
            for dj in (0, 1):
                node = (corner[:, 0] + di) % self.cells * self.cells + (corner[:, 1] + dj) % self.cells
                grid.index_add_(0, node, charges * shares[di][:, 0] * shares[dj][:, 1])
        return grid.view(self.cells, self.cells)


particles, cells = 1000000, 256
# Sizes vary between trials, except under a judge that lacks the helper.
jitter = popcorn_pri.jitter_int if "popcorn_pri" in globals() else int


def get_inputs():
    n = jitter(particles)
    return [(cells * torch.rand(n, 2)).remainder(cells), torch.randn(n)]


def get_init_inputs():
    return [cells]
