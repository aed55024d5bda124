import torch
from torch import nn
from torch.nn import functional


class Model(nn.Module):
    """A language model's head and its loss for each token: z = x W^T, y[t] = logsumexp(z[t]) - z[t, targets[t]].

    The loss is 0 where the target is -100.
    """

    def __init__(self, width, vocabulary):
        super().__init__()
        self.head = nn.Linear(width, vocabulary, bias=False)

    def forward(self, x, targets):
        return functional.cross_entropy(self.head(x), targets.long(), reduction="none")


tokens, width, vocabulary = 384, 256, 32000
# Sizes vary between trials, except under a judge that lacks the helper.
jitter = popcorn_pri.jitter_int if "popcorn_pri" in globals() else int


def get_inputs():
    count = jitter(tokens)
    targets = torch.randint(vocabulary, (count,), dtype=torch.int32)
    return [4 * torch.randn(count, width), targets.masked_fill(torch.randint(10, (count,)) == 0, -100)]


def get_init_inputs():
    return [width, vocabulary]
