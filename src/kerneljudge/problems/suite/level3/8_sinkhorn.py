import math

import torch
from torch import nn


class Model(nn.Module):
    """Entropic optimal transport between n and m equally weighted points, by Sinkhorn's iteration in log space.

    With s[i, j] = -|a[i] - b[j]|^2 / 0.5 and g = 0, each iteration sets f = -log n - logsumexp_j(s + g) and then
    g = -log m - logsumexp_i(s + f). It returns where the plan sends each point: y[i] = sum_j softmax_j(s + g) b[j].
    """

    def __init__(self, iterations):
        super().__init__()
        self.iterations = iterations

    def forward(self, a, b):
        scores = -(a[:, :, None] - b[:, None]).square().sum(-1) / 0.5
        g = torch.zeros_like(scores[:, :1])
        for _ in range(self.iterations):
            f = -math.log(a.shape[1]) - (scores + g).logsumexp(2, keepdim=True)
            g = -math.log(b.shape[1]) - (scores + f).logsumexp(1, keepdim=True)
        return (scores + g).softmax(2) @ b


batch, sources, targets, iterations = 8, 256, 320, 20
# Sizes vary between trials, except under a judge that lacks the helper.
jitter = popcorn_pri.jitter_int if "popcorn_pri" in globals() else int


def get_inputs():
    return [torch.randn(batch, jitter(sources), 3), torch.randn(batch, jitter(targets), 3)]


def get_init_inputs():
    return [iterations]
