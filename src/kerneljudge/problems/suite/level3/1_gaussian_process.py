import math

import torch
from torch import nn


class Model(nn.Module):
    """Exact Gaussian-process regression: the posterior's mean and variance at test points, for a batch of data sets.

    k(a, b) = exp(log_variance) exp(-|a - b|^2 / (2 exp(log_lengthscale)^2)), and K = k(train, train) + noise I.
    mean = k(test, train) K^-1 y, of shape [batch, test, 1].
    variance = max(k(t, t) - k(t, train) K^-1 k(train, t), 1e-6) for each test point t, of shape [batch, test].
    """

    def __init__(self, input_dim, noise=0.01, lengthscale=1.0, variance=1.0):
        super().__init__()
        self.noise = noise
        self.log_lengthscale = nn.Parameter(torch.tensor(math.log(lengthscale)))
        self.log_variance = nn.Parameter(torch.tensor(math.log(variance)))

    def covariance(self, a, b):
        distances = (a[:, :, None] - b[:, None]).square().sum(-1)
        return self.log_variance.exp() * (-distances / (2 * self.log_lengthscale.exp().square())).exp()

    def forward(self, x_train, y_train, x_test):
        identity = torch.eye(x_train.shape[1], dtype=x_train.dtype, device=x_train.device)
        factor = torch.linalg.cholesky(self.covariance(x_train, x_train) + self.noise * identity)
        cross = self.covariance(x_train, x_test)
        mean = cross.mT @ torch.cholesky_solve(y_train, factor)
        explained = torch.linalg.solve_triangular(factor, cross, upper=False).square().sum(1)
        return mean, (self.log_variance.exp() - explained).clamp(min=1e-6)


batch_size, num_train, num_test, input_dim = 8, 128, 32, 4
# Sizes vary between trials, except under a judge that lacks the helper.
jitter = popcorn_pri.jitter_int if "popcorn_pri" in globals() else int


def get_inputs():
    batch, n = jitter(batch_size), jitter(num_train)
    return [torch.randn(batch, n, input_dim), torch.randn(batch, n, 1), torch.randn(batch, jitter(num_test), input_dim)]


def get_init_inputs():
    return [input_dim]
