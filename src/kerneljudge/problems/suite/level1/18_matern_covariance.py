import math

import torch
from torch import nn


class Model(nn.Module):
    """The Matern 5/2 covariance of two sets of points: k = (1 + r + r^2 / 3) exp(-r).

    r = sqrt(5) |(a[i] - b[j]) / lengthscale|, with a length scale for each feature.
    """

    def __init__(self, features):
        super().__init__()
        self.log_lengthscale = nn.Parameter(torch.ones(features))

    def forward(self, a, b):
        scale = math.sqrt(5) / self.log_lengthscale.exp()
        r = ((a * scale)[:, None] - b * scale).norm(dim=-1)
        return (1 + r + r.square() / 3) * (-r).exp()


rows, columns, features = 2048, 1024, 8
# Sizes vary between trials, except under a judge that lacks the helper.
jitter = popcorn_pri.jitter_int if "popcorn_pri" in globals() else int


def get_inputs():
    return [torch.randn(jitter(rows), features), torch.randn(jitter(columns), features)]


def get_init_inputs():
    return [features]
