import torch
from torch import nn


class Model(nn.Module):
    """The Viterbi recursion of a linear-chain model: the score of the best path that ends in each tag.

    v[0, j] = emissions[0, j], and v[t, j] = emissions[t, j] + max_i (v[t-1, i] + transitions[i, j]).
    Sequence b ends after lengths[b] >= 1 steps, and its last v is returned.
    """

    def __init__(self, tags):
        super().__init__()
        self.transitions = nn.Parameter(torch.randn(tags, tags))

    def forward(self, emissions, lengths):
        best = emissions[:, 0]
        for t in range(1, emissions.shape[1]):
            extended = emissions[:, t] + (best[:, :, None] + self.transitions).amax(1)
            best = torch.where(t < lengths[:, None], extended, best)
        return best


batch, steps, tags = 256, 128, 48
# Sizes vary between trials, except under a judge that lacks the helper.
jitter = popcorn_pri.jitter_int if "popcorn_pri" in globals() else int


def get_inputs():
    count, n = jitter(batch), jitter(steps)
    return [torch.randn(count, n, tags), torch.randint(1, n + 1, (count,), dtype=torch.int32)]


def get_init_inputs():
    return [tags]
