import math

import torch
from torch import nn
from torch.nn import functional


class Model(nn.Module):
    """A graph attention layer on edges from sources[e] to targets[e], which are sorted by target.

    h = x W^T, split into heads. An edge j -> i scores leaky_relu(a_source . h[j] + a_target . h[i], 0.2), and y[i] is
    the sum of h[j] weighted by the softmax of those scores over the edges into i. It is 0 for a node without any.
    """

    def __init__(self, features, heads, head_dim):
        super().__init__()
        self.projection = nn.Linear(features, heads * head_dim, bias=False)
        self.a_source = nn.Parameter(torch.randn(heads, head_dim) / math.sqrt(head_dim))
        self.a_target = nn.Parameter(torch.randn(heads, head_dim) / math.sqrt(head_dim))

    def forward(self, x, sources, targets):
        sources, targets = sources.long(), targets.long()
        h = self.projection(x).unflatten(1, self.a_source.shape)
        sent, received = (h * self.a_source).sum(-1), (h * self.a_target).sum(-1)
        scores = functional.leaky_relu(sent[sources] + received[targets], 0.2)
        blank = torch.zeros_like(sent)
        largest = blank.scatter_reduce(0, targets[:, None].expand_as(scores), scores, "amax", include_self=False)
        weights = (scores - largest[targets]).exp()
        weights = weights / blank.index_add(0, targets, weights)[targets]
        return torch.zeros_like(h).index_add_(0, targets, weights[..., None] * h[sources]).flatten(1)


nodes, edges, features, heads, head_dim = 16384, 130000, 128, 4, 16
# Sizes vary between trials, except under a judge that lacks the helper.
jitter = popcorn_pri.jitter_int if "popcorn_pri" in globals() else int


def get_inputs():
    n, count = jitter(nodes), jitter(edges)
    sources, targets = (torch.randint(n, (count,), dtype=torch.int32) for _ in range(2))
    return [torch.randn(n, features), sources, targets.sort().values]


def get_init_inputs():
    return [features, heads, head_dim]
