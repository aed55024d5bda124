import torch
from torch import nn


class Model(nn.Module):
    """A gated causal convolution with a filter as long as the sequence, computed by FFT.

    y[b, c, t] = gate[b, c, t] * (skip[c] x[b, c, t] + the sum over s <= t of filters[c, t - s] x[b, c, s]).
    """

    def __init__(self, channels, length):
        super().__init__()
        self.filters = nn.Parameter(0.05 * torch.randn(channels, length) * torch.linspace(0, -4, length).exp())
        self.skip = nn.Parameter(torch.ones(channels, 1))

    def forward(self, x, gate):
        padded = 2 * x.shape[-1]
        spectrum = torch.fft.rfft(x, padded) * torch.fft.rfft(self.filters, padded)
        return gate * (self.skip * x + torch.fft.irfft(spectrum, padded)[..., : x.shape[-1]])


batch, channels, length = 8, 128, 2048
# Sizes vary between trials, except under a judge that lacks the helper.
jitter = popcorn_pri.jitter_int if "popcorn_pri" in globals() else int


def get_inputs():
    count = jitter(batch)
    return [torch.randn(count, channels, length) for _ in range(2)]


def get_init_inputs():
    return [channels, length]
