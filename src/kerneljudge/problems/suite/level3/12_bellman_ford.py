import torch
from torch import nn


class Model(nn.Module):
    """The shortest distances from node 0 over paths of at most `rounds` edges, capped at 100.

    Each round sets d[i] = min(d[i], d[j] + lengths[e] over the edges e: j -> i), reading only the last round's values.
    Edges are sorted by target, and their lengths are positive.
    """

    def __init__(self, rounds):
        super().__init__()
        self.rounds = rounds

    def forward(self, starts, sources, lengths):
        targets = torch.repeat_interleave(starts.long().diff(), output_size=len(sources))
        sources, distance = sources.long(), lengths.new_full((len(starts) - 1,), 100)
        distance[:1] = 0
        for _ in range(self.rounds):
            distance = distance.scatter_reduce(0, targets, distance[sources] + lengths, "amin")
        return distance


nodes, mean_degree, rounds = 60000, 8, 12
# Sizes vary between trials, except under a judge that lacks the helper.
jitter = popcorn_pri.jitter_int if "popcorn_pri" in globals() else int


def get_inputs():
    n = jitter(nodes)
    edges = n * mean_degree
    cuts = torch.randint(edges + 1, (n - 1,), dtype=torch.int32).sort().values
    starts = torch.cat([cuts.new_zeros(1), cuts, cuts.new_full((1,), edges)])
    sources = torch.randint(n, (edges,), dtype=torch.int32)
    # So that some paths always leave node 0.
    sources[::10000] = 0
    return [starts, sources, 0.1 + torch.rand(edges).abs()]


def get_init_inputs():
    return [rounds]
