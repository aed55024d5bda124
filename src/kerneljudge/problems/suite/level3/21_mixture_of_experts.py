import math

import torch
from torch import nn
from torch.nn import functional


class Model(nn.Module):
    """A sparse mixture-of-experts layer: each token goes to the two experts with the largest router logits.

    y = the sum over those experts e of softmax(their two logits)[e] * down[e] (silu(gate[e] x) * (up[e] x)).
    """

    def __init__(self, width, hidden, experts):
        super().__init__()
        self.router = nn.Linear(width, experts, bias=False)
        self.gate = nn.Parameter(torch.randn(experts, hidden, width) / math.sqrt(width))
        self.up = nn.Parameter(torch.randn(experts, hidden, width) / math.sqrt(width))
        self.down = nn.Parameter(torch.randn(experts, width, hidden) / math.sqrt(hidden))

    def forward(self, x):
        logits, chosen = self.router(x).topk(2)
        shares, y = logits.softmax(-1), torch.zeros_like(x)
        for e in range(len(self.gate)):
            tokens, ranks = torch.where(chosen == e)
            routed = x[tokens]
            hidden = functional.silu(routed @ self.gate[e].T) * (routed @ self.up[e].T)
            y.index_add_(0, tokens, shares[tokens, ranks, None] * (hidden @ self.down[e].T))
        return y


tokens, width, hidden, experts = 1024, 512, 512, 8
# Sizes vary between trials, except under a judge that lacks the helper.
jitter = popcorn_pri.jitter_int if "popcorn_pri" in globals() else int


def get_inputs():
    return [torch.randn(jitter(tokens), width)]


def get_init_inputs():
    return [width, hidden, experts]
