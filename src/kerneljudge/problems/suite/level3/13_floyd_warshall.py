import torch
from torch import nn


class Model(nn.Module):
    """All shortest distances in complete directed graphs with positive edge lengths and a zero diagonal.

    For each node k in turn, d[i, j] = min(d[i, j], d[i, k] + d[k, j]).
    """

    def forward(self, distances):
        for k in range(distances.shape[1]):
            distances = torch.minimum(distances, distances[:, :, k, None] + distances[:, None, k])
        return distances


graphs, nodes = 4, 256
# Sizes vary between trials, except under a judge that lacks the helper.
jitter = popcorn_pri.jitter_int if "popcorn_pri" in globals() else int


def get_inputs():
    n = jitter(nodes)
    return [(0.01 + torch.rand(graphs, n, n).abs()) * (1 - torch.eye(n))]


def get_init_inputs():
    return []
