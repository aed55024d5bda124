import torch
from torch import nn
from torch.nn import functional


class Model(nn.Module):
    """A fixed number of conjugate-gradient iterations on A u = b, from u = 0, without a preconditioner.

    (A u)[y, x] = (4 + absorption[y, x]) u[y, x] less the four neighbours, which are 0 outside the grid.
    """

    def __init__(self, iterations):
        super().__init__()
        self.iterations = iterations

    def forward(self, b, absorption):
        u, residual, direction, size = torch.zeros_like(b), b, b, b.square().sum()
        for _ in range(self.iterations):
            p = functional.pad(direction, (1, 1, 1, 1))
            image = (4 + absorption) * direction - p[:-2, 1:-1] - p[2:, 1:-1] - p[1:-1, :-2] - p[1:-1, 2:]
            step = size / (direction * image).sum()
            u, residual = u + step * direction, residual - step * image
            size, previous = residual.square().sum(), size
            direction = residual + size / previous * direction
        return u


height, width, iterations = 512, 640, 25
# Sizes vary between trials, except under a judge that lacks the helper.
jitter = popcorn_pri.jitter_int if "popcorn_pri" in globals() else int


def get_inputs():
    shape = jitter(height), jitter(width)
    return [torch.randn(shape), 0.01 + 0.05 * torch.rand(shape).abs()]


def get_init_inputs():
    return [iterations]
