import math

import torch
from torch import nn


class Model(nn.Module):
    """The gradient of a logistic regression's log posterior, for many chains at once, under a unit normal prior.

    y[c] = sum_n (labels[n] - sigmoid(x[n] . weights[c])) x[n] - weights[c].
    """

    def forward(self, weights, x, labels):
        return (labels.to(x.dtype) - (weights @ x.T).sigmoid()) @ x - weights


chains, observations, features = 256, 20000, 64
# Sizes vary between trials, except under a judge that lacks the helper.
jitter = popcorn_pri.jitter_int if "popcorn_pri" in globals() else int


def get_inputs():
    n = jitter(observations)
    weights = torch.randn(jitter(chains), features) / math.sqrt(features)
    return [weights, torch.randn(n, features), torch.randint(2, (n,), dtype=torch.int32)]


def get_init_inputs():
    return []
