import torch
from torch import nn
from torch.nn import functional


class Model(nn.Module):
    """Filters each channel and keeps one sample in `factor`: y[c, n] = sum_k taps[k] x[c, factor * n + k]."""

    def __init__(self, taps, factor):
        super().__init__()
        self.factor = factor
        times = (torch.arange(taps) - (taps - 1) / 2) / factor
        self.taps = nn.Parameter(times.sinc() * torch.hamming_window(taps, periodic=False) / factor)

    def forward(self, x):
        return functional.conv1d(x[:, None], self.taps[None, None], stride=self.factor)[:, 0]


channels, samples, taps, factor = 64, 48000, 63, 4
# Sizes vary between trials, except under a judge that lacks the helper.
jitter = popcorn_pri.jitter_int if "popcorn_pri" in globals() else int


def get_inputs():
    return [torch.randn(jitter(channels), jitter(samples))]


def get_init_inputs():
    return [taps, factor]
