import torch
from torch import nn


class Model(nn.Module):
    """A first-order scan along time: h[b, t] = decay[b, t] * h[b, t-1] + x[b, t], from h = 0, with 0 < decay < 1."""

    def forward(self, decay, x):
        states = [x[:, 0]]
        for t in range(1, x.shape[1]):
            states.append(torch.addcmul(x[:, t], decay[:, t], states[-1]))
        return torch.stack(states, 1)


batch, steps, width = 8, 512, 1024
# Sizes vary between trials, except under a judge that lacks the helper.
jitter = popcorn_pri.jitter_int if "popcorn_pri" in globals() else int


def get_inputs():
    shape = jitter(batch), jitter(steps), width
    return [(2 + torch.randn(shape)).sigmoid(), torch.randn(shape)]


def get_init_inputs():
    return []
