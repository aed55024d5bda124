import math

import torch
from torch import nn


class Model(nn.Module):
    """Leapfrog trajectories of Hamiltonian Monte Carlo on a multivariate Student-t density with 8 degrees of freedom.

    The potential is U(q) = (8 + d) / 2 log(1 + q . S q / 8), with S = factor factor^T + I. Each step of size e = 0.05
    does p = p - e grad U / 2, q = q + e p, p = p - e grad U / 2. It returns the last q and p, stacked.
    """

    def __init__(self, features, steps):
        super().__init__()
        self.steps = steps
        self.factor = nn.Parameter(torch.randn(features, features) / math.sqrt(features))

    def forward(self, q, p):
        precision = self.factor @ self.factor.T + torch.eye(q.shape[1], dtype=q.dtype, device=q.device)

        def gradient(q):
            pulled = q @ precision
            return (8 + q.shape[1]) * pulled / (8 + (q * pulled).sum(1, keepdim=True))

        force = gradient(q)
        for _ in range(self.steps):
            p = p - 0.025 * force
            q = q + 0.05 * p
            force = gradient(q)
            p = p - 0.025 * force
        return torch.stack([q, p])


chains, features, steps = 4096, 64, 32
# Sizes vary between trials, except under a judge that lacks the helper.
jitter = popcorn_pri.jitter_int if "popcorn_pri" in globals() else int


def get_inputs():
    count = jitter(chains)
    return [torch.randn(count, features) for _ in range(2)]


def get_init_inputs():
    return [features, steps]
