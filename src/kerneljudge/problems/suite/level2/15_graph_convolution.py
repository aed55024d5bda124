import torch
from torch import nn


class Model(nn.Module):
    """A graph convolution on edges from sources[e] to targets[e]: y = relu(D^(-1/2) (A + I) D^(-1/2) x W^T + bias).

    A[i, j] counts the edges j -> i, and the diagonal matrix D holds the row sums of A + I. Edges are in no order.
    """

    def __init__(self, features, outputs):
        super().__init__()
        self.projection = nn.Linear(features, outputs, bias=False)
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x, sources, targets):
        scale = x.new_ones(len(x)).index_add_(0, targets.long(), x.new_ones(len(targets))).rsqrt()[:, None]
        h = scale * self.projection(x)
        return (scale * h.index_add(0, targets.long(), h[sources.long()]) + self.bias).relu()


nodes, edges, features, outputs = 20000, 160000, 128, 64
# Sizes vary between trials, except under a judge that lacks the helper.
jitter = popcorn_pri.jitter_int if "popcorn_pri" in globals() else int


def get_inputs():
    n, count = jitter(nodes), jitter(edges)
    return [torch.randn(n, features), *(torch.randint(n, (count,), dtype=torch.int32) for _ in range(2))]


def get_init_inputs():
    return [features, outputs]
