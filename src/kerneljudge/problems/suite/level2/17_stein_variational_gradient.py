import math

import torch
from torch import nn


class Model(nn.Module):
    """The direction in which Stein variational gradient descent moves particles x, given their scores grad log p(x).

    y[i] = mean_j k[i, j] (scores[j] + (x[i] - x[j]) / h), with k[i, j] = exp(-|x[i] - x[j]|^2 / (2 h)).
    The bandwidth h is the sum of the coordinates' variances over log(n + 1).
    """

    def forward(self, x, scores):
        bandwidth = x.var(0, correction=0).sum() / math.log(len(x) + 1)
        squares = x.square().sum(-1)
        k = (-(squares[:, None] + squares - 2 * x @ x.T) / (2 * bandwidth)).exp()
        return (k @ scores + (k.sum(1, keepdim=True) * x - k @ x) / bandwidth) / len(x)


particles, features = 3000, 32
# Sizes vary between trials, except under a judge that lacks the helper.
jitter = popcorn_pri.jitter_int if "popcorn_pri" in globals() else int


def get_inputs():
    n = jitter(particles)
    return [torch.randn(n, features) for _ in range(2)]


def get_init_inputs():
    return []
