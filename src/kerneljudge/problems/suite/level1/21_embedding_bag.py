import torch
from torch import nn
from torch.nn import functional


class Model(nn.Module):
    """Weighted sums of rows of a table: y[i] = sum of weights[e] * table[ids[e]] over starts[i] <= e < starts[i+1].

    Bags may be empty.
    """

    def __init__(self, vocabulary, width):
        super().__init__()
        self.table = nn.Parameter(torch.randn(vocabulary, width))

    def forward(self, ids, starts, weights):
        return functional.embedding_bag(
            ids.long(), self.table, starts.long(), mode="sum", per_sample_weights=weights, include_last_offset=True
        )


vocabulary, width, bags, lookups = 50000, 128, 16384, 500000
# Sizes vary between trials, except under a judge that lacks the helper.
jitter = popcorn_pri.jitter_int if "popcorn_pri" in globals() else int


def get_inputs():
    count = jitter(lookups)
    cuts = torch.randint(count + 1, (jitter(bags) - 1,), dtype=torch.int32).sort().values
    starts = torch.cat([cuts.new_zeros(1), cuts, cuts.new_full((1,), count)])
    return [torch.randint(vocabulary, (count,), dtype=torch.int32), starts, torch.randn(count)]


def get_init_inputs():
    return [vocabulary, width]
