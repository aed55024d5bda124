import torch
from torch import nn


class Model(nn.Module):
    """A batched matrix product in log space: y[b, i, j] = log sum_k exp(a[b, i, k] + c[b, k, j])."""

    def forward(self, a, c):
        return (a[..., None] + c[:, None]).logsumexp(2)


batch, states = 40, 64
# Sizes vary between trials, except under a judge that lacks the helper.
jitter = popcorn_pri.jitter_int if "popcorn_pri" in globals() else int


def get_inputs():
    n = jitter(states)
    shape = jitter(batch), n, n
    return [4 * torch.randn(shape), 4 * torch.randn(shape)]


def get_init_inputs():
    return []
