import torch
from torch import nn


class Model(nn.Module):
    """Routes each token to its best experts, with a bias that balances load but does not enter the gates.

    s = sigmoid(x W^T). The experts with the `chosen` largest s + bias get s / (their sum of s); the others get 0.
    """

    def __init__(self, width, experts, chosen):
        super().__init__()
        self.chosen = chosen
        self.router = nn.Linear(width, experts, bias=False)
        self.bias = nn.Parameter(0.05 * torch.randn(experts))

    def forward(self, x):
        affinity = self.router(x).sigmoid()
        best = (affinity + self.bias).topk(self.chosen).indices
        gates = affinity.gather(1, best)
        return torch.zeros_like(affinity).scatter(1, best, gates / gates.sum(-1, keepdim=True))


tokens, width, experts, chosen = 4096, 1024, 64, 6
# Sizes vary between trials, except under a judge that lacks the helper.
jitter = popcorn_pri.jitter_int if "popcorn_pri" in globals() else int


def get_inputs():
    return [torch.randn(jitter(tokens), width)]


def get_init_inputs():
    return [width, experts, chosen]
