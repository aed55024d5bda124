import torch
from torch import nn


class Model(nn.Module):
    """Expectation-maximisation for a mixture of diagonal Gaussians, from equal weights and unit variances.

    Each iteration finds the responsibilities r = softmax_k(log weight[k] + log N(x; mean[k], variance[k])), and with
    n = sum r + 1 sets weight = n / sum n, mean = sum r x / n and variance = sum r x^2 / n - mean^2 + 0.1.
    It returns the last means and variances, stacked.
    """

    def __init__(self, iterations):
        super().__init__()
        self.iterations = iterations

    def forward(self, x, means):
        variances, counts = torch.ones_like(means), means.new_ones(len(means), 1)
        for _ in range(self.iterations):
            heights = counts.log()[:, 0] - (variances.log() + means.square() / variances).sum(1) / 2
            shares = (heights + x @ (means / variances).T - x.square() @ (0.5 / variances).T).softmax(1)
            counts = shares.sum(0)[:, None] + 1
            means = shares.T @ x / counts
            variances = shares.T @ x.square() / counts - means.square() + 0.1
        return torch.stack([means, variances])


points, components, features, iterations = 50000, 16, 16, 6
# Sizes vary between trials, except under a judge that lacks the helper.
jitter = popcorn_pri.jitter_int if "popcorn_pri" in globals() else int


def get_inputs():
    n, centres = jitter(points), torch.randn(components, features)
    x = centres[torch.randint(components, (n,))] + torch.randn(n, features)
    return [x, centres + 0.5 * torch.randn(components, features)]


def get_init_inputs():
    return [iterations]
