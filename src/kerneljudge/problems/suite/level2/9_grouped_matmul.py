import math

import torch
from torch import nn
from torch.nn import functional


class Model(nn.Module):
    """One linear layer and GELU for each expert, on tokens that are sorted by expert.

    y[t] = gelu(weight[e] x[t] + bias[e]) for starts[e] <= t < starts[e+1]. An expert may have no tokens.
    """

    def __init__(self, experts, width, outputs):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(experts, outputs, width) / math.sqrt(width))
        self.bias = nn.Parameter(0.1 * torch.randn(experts, outputs))

    def forward(self, x, starts):
        groups = x.split(starts.long().diff().tolist())
        products = [functional.linear(group, self.weight[e], self.bias[e]) for e, group in enumerate(groups)]
        return functional.gelu(torch.cat(products))


tokens, experts, width, outputs = 4096, 16, 512, 768
# Sizes vary between trials, except under a judge that lacks the helper.
jitter = popcorn_pri.jitter_int if "popcorn_pri" in globals() else int


def get_inputs():
    count = jitter(tokens)
    cuts = torch.randint(count + 1, (experts - 1,), dtype=torch.int32).sort().values
    return [torch.randn(count, width), torch.cat([cuts.new_zeros(1), cuts, cuts.new_full((1,), count)])]


def get_init_inputs():
    return [experts, width, outputs]
