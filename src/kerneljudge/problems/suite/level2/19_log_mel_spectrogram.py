import torch
from torch import nn


class Model(nn.Module):
    """Log-mel features of audio at 16 kHz: y = log(|rfft(window * frame)|^2 filters + 1e-6), for each whole frame.

    The window is a periodic Hann window. The filters are triangles whose corners are evenly spaced from 0 to 8 kHz on
    the mel scale, 2595 log10(1 + f / 700).
    """

    def __init__(self, frame, hop, bands):
        super().__init__()
        self.hop = hop
        corners = 700 * ((1 + 8000 / 700) ** torch.linspace(0, 1, bands + 2) - 1)
        frequencies = torch.linspace(0, 8000, frame // 2 + 1)[:, None]
        rising = (frequencies - corners[:-2]) / corners.diff()[:-1]
        falling = (corners[2:] - frequencies) / corners.diff()[1:]
        self.register_buffer("filters", torch.minimum(rising, falling).clamp(min=0))
        self.register_buffer("window", torch.hann_window(frame))

    def forward(self, audio):
        spectra = torch.fft.rfft(audio.unfold(1, len(self.window), self.hop) * self.window)
        return (torch.view_as_real(spectra).square().sum(-1) @ self.filters + 1e-6).log()


clips, samples, frame, hop, bands = 16, 160000, 512, 160, 64
# Sizes vary between trials, except under a judge that lacks the helper.
jitter = popcorn_pri.jitter_int if "popcorn_pri" in globals() else int


def get_inputs():
    return [0.1 * torch.randn(jitter(clips), jitter(samples))]


def get_init_inputs():
    return [frame, hop, bands]
