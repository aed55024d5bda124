import torch
from torch import nn


class Model(nn.Module):
    """Personalised PageRank by power iteration from r = teleport, on edges sources[e] -> targets[e], sorted by target.

    r[i] = 0.85 (the sum over edges j -> i of r[j] / out_degree[j]) + (0.15 + 0.85 lost) teleport[i], where `lost` is
    the total rank of the nodes that no edge leaves. The result is multiplied by the number of nodes.
    """

    def __init__(self, iterations):
        super().__init__()
        self.iterations = iterations

    def forward(self, sources, targets, teleport):
        sources, targets = sources.long(), targets.long()
        degree = torch.zeros_like(teleport).index_add_(0, sources, teleport.new_ones(len(sources)))
        is_dead_end, share, rank = degree == 0, 0.85 / degree.clamp(min=1), teleport
        for _ in range(self.iterations):
            restart = (0.15 + 0.85 * (rank * is_dead_end).sum()) * teleport
            rank = restart.index_add_(0, targets, (rank * share)[sources])
        return rank * len(rank)


nodes, edges, iterations = 100000, 500000, 15
# Sizes vary between trials, except under a judge that lacks the helper.
jitter = popcorn_pri.jitter_int if "popcorn_pri" in globals() else int


def get_inputs():
    n, count = jitter(nodes), jitter(edges)
    sources, targets = (torch.randint(n, (count,), dtype=torch.int32) for _ in range(2))
    return [sources, targets.sort().values, torch.randn(n).softmax(0)]


def get_init_inputs():
    return [iterations]
