import torch
from torch import nn


class Model(nn.Module):
    """The tropical matrix product: y[i, j] = min_k (a[i, k] + b[k, j])."""

    def forward(self, a, b):
        return (a[:, :, None] + b).amin(1)


rows, inner, columns = 384, 192, 320
# Sizes vary between trials, except under a judge that lacks the helper.
jitter = popcorn_pri.jitter_int if "popcorn_pri" in globals() else int


def get_inputs():
    k = jitter(inner)
    return [torch.randn(jitter(rows), k), torch.randn(k, jitter(columns))]


def get_init_inputs():
    return []
