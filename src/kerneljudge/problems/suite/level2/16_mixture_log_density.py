import math

import torch
from torch import nn


class Model(nn.Module):
    """The log density of each point under a mixture of Gaussians with full covariances.

    y = logsumexp_k (log softmax(logits)[k] + log det U[k] - |(x - means[k]) U[k]|^2 / 2) - d log(2 pi) / 2, where the
    precision's factor U[k] has exp(log_diagonal[k]) on its diagonal and the entries of upper[k] above it.
    """

    def __init__(self, components, features):
        super().__init__()
        self.logits = nn.Parameter(torch.randn(components))
        self.means = nn.Parameter(torch.randn(components, features))
        self.log_diagonal = nn.Parameter(0.2 * torch.randn(components, features))
        self.upper = nn.Parameter(0.1 * torch.randn(components, features, features))

    def forward(self, x):
        factors = self.upper.triu(1) + torch.diag_embed(self.log_diagonal.exp())
        distances = ((x - self.means[:, None]) @ factors).square().sum(-1)
        heights = self.logits.log_softmax(0) + self.log_diagonal.sum(-1)
        return (heights[:, None] - distances / 2).logsumexp(0) - x.shape[1] * math.log(2 * math.pi) / 2


points, components, features = 16384, 32, 16
# Sizes vary between trials, except under a judge that lacks the helper.
jitter = popcorn_pri.jitter_int if "popcorn_pri" in globals() else int


def get_inputs():
    return [torch.randn(jitter(points), features)]


def get_init_inputs():
    return [components, features]
