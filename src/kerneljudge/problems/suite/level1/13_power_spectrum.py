import torch
from torch import nn


class Model(nn.Module):
    """The periodogram of each row: y[k] = |sum_n x[n] exp(-2 pi i k n / N)|^2 / N, for k = 0..N/2."""

    def forward(self, x):
        return torch.view_as_real(torch.fft.rfft(x)).square().sum(-1) / x.shape[-1]


signals, samples = 4096, 1024
# Sizes vary between trials, except under a judge that lacks the helper.
jitter = popcorn_pri.jitter_int if "popcorn_pri" in globals() else int


def get_inputs():
    return [torch.randn(jitter(signals), samples)]


def get_init_inputs():
    return []
