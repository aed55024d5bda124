import torch
from torch import nn


class Model(nn.Module):
    """Solves one diagonally dominant tridiagonal system for each column of the inputs.

    lower[i] x[i-1] + diagonal[i] x[i] + upper[i] x[i+1] = right[i], where terms outside the system are left out.
    """

    def forward(self, lower, diagonal, upper, right):
        ratios, partials = [upper[0] / diagonal[0]], [right[0] / diagonal[0]]
        for i in range(1, len(diagonal)):
            pivot = diagonal[i] - lower[i] * ratios[-1]
            partials.append((right[i] - lower[i] * partials[-1]) / pivot)
            ratios.append(upper[i] / pivot)
        for i in reversed(range(len(diagonal) - 1)):
            partials[i] = partials[i] - ratios[i] * partials[i + 1]
        return torch.stack(partials)


unknowns, systems = 64, 16384
# Sizes vary between trials, except under a judge that lacks the helper.
jitter = popcorn_pri.jitter_int if "popcorn_pri" in globals() else int


def get_inputs():
    shape = jitter(unknowns), jitter(systems)
    lower, upper = torch.randn(shape), torch.randn(shape)
    return [lower, lower.abs() + upper.abs() + 0.5, upper, torch.randn(shape)]


def get_init_inputs():
    return []
