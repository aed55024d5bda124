import torch
from torch import nn


class Model(nn.Module):
    """Drift-kick-drift steps of size 0.05 for gravitating systems. It returns positions and velocities, stacked.

    Each step does x = x + 0.025 v, v = v + 0.05 a, x = x + 0.025 v, with
    a[i] = sum_j m[j] d / (|d|^2 + 0.05)^(3/2) and d = x[j] - x[i].
    """

    def __init__(self, steps):
        super().__init__()
        self.steps = steps

    def forward(self, x, v, masses):
        for _ in range(self.steps):
            x = x + 0.025 * v
            offsets = x[:, None] - x[:, :, None]
            pull = masses[:, None] * (offsets.square().sum(-1) + 0.05).rsqrt() ** 3
            v = v + 0.05 * (pull[..., None] * offsets).sum(2)
            x = x + 0.025 * v
        return torch.stack([x, v])


systems, bodies, steps = 32, 128, 8
# Sizes vary between trials, except under a judge that lacks the helper.
jitter = popcorn_pri.jitter_int if "popcorn_pri" in globals() else int


def get_inputs():
    shape = jitter(systems), jitter(bodies)
    return [torch.randn(*shape, 3), 0.3 * torch.randn(*shape, 3), (0.5 + torch.rand(shape).abs()) / bodies]


def get_init_inputs():
    return [steps]
