import torch
from torch import nn


class Model(nn.Module):
    """The tenth step of AdamW after clipping the gradient to norm 1. It returns the new weights and moments, stacked.

    g = gradient / max(|gradient|, 1), m' = 0.9 m + 0.1 g and v' = 0.99 v + 0.01 g^2.
    w' = (1 - 0.01 * 0.1) w - 0.01 (m' / (1 - 0.9^10)) / (sqrt(v' / (1 - 0.99^10)) + 1e-8).
    """

    def forward(self, weights, gradient, mean, variance):
        gradient = gradient / gradient.square().sum().sqrt().clamp(min=1)
        mean, variance = 0.9 * mean + 0.1 * gradient, 0.99 * variance + 0.01 * gradient.square()
        step = (mean / (1 - 0.9**10)) / ((variance / (1 - 0.99**10)).sqrt() + 1e-8)
        return torch.stack([(1 - 0.01 * 0.1) * weights - 0.01 * step, mean, variance])


parameters = 2000000
# Sizes vary between trials, except under a judge that lacks the helper.
jitter = popcorn_pri.jitter_int if "popcorn_pri" in globals() else int


def get_inputs():
    n = jitter(parameters)
    return [0.02 * torch.randn(n), 0.002 * torch.randn(n), 2e-4 * torch.randn(n), 5e-8 * (0.1 + torch.rand(n).abs())]


def get_init_inputs():
    return []
