import torch
from torch import nn


class Model(nn.Module):
    """For each lower-triangular L and right-hand side B, the X with L X = B."""

    def forward(self, lower, right):
        return torch.linalg.solve_triangular(lower, right, upper=False)


batch, size, right_sides = 512, 64, 32
# Sizes vary between trials, except under a judge that lacks the helper.
jitter = popcorn_pri.jitter_int if "popcorn_pri" in globals() else int


def get_inputs():
    count, n = jitter(batch), jitter(size)
    below = torch.randn(count, n, n).tril(-1) / n**0.5
    lower = below + torch.diag_embed(1 + below.norm(dim=-1))
    return [lower, torch.randn(count, n, jitter(right_sides))]


def get_init_inputs():
    return []
