import torch
from torch import nn


class Model(nn.Module):
    """Softened gravitational acceleration from all pairs of bodies.

    a[i] = sum_j m[j] d / (|d|^2 + 0.01)^(3/2), d = x[j] - x[i].
    """

    def forward(self, positions, masses):
        offsets = positions[None] - positions[:, None]
        pull = masses * (offsets.square().sum(-1) + 0.01).rsqrt() ** 3
        return (pull[..., None] * offsets).sum(1)


bodies = 2048
# Sizes vary between trials, except under a judge that lacks the helper.
jitter = popcorn_pri.jitter_int if "popcorn_pri" in globals() else int


def get_inputs():
    n = jitter(bodies)
    return [torch.randn(n, 3), (0.5 + torch.rand(n).abs()) / n]


def get_init_inputs():
    return []
