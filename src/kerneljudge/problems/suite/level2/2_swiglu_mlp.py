import torch
from torch import nn
from torch.nn import functional


class Model(nn.Module):
    """The gated feed-forward block of Llama-style models: y = down(silu(gate(x)) * up(x)), without biases."""

    def __init__(self, width, hidden):
        super().__init__()
        self.gate = nn.Linear(width, hidden, bias=False)
        self.up = nn.Linear(width, hidden, bias=False)
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x):
        return self.down(functional.silu(self.gate(x)) * self.up(x))


tokens, width, hidden = 384, 1024, 2816
# Sizes vary between trials, except under a judge that lacks the helper.
jitter = popcorn_pri.jitter_int if "popcorn_pri" in globals() else int


def get_inputs():
    return [torch.randn(jitter(tokens), width)]


def get_init_inputs():
    return [width, hidden]
