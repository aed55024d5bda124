import torch
from torch import nn
from torch.nn import functional


class Model(nn.Module):
    """A bank of recursive second-order band-pass filters, and the root mean square of each band's output.

    For a band with pole radius r = sigmoid(radius_logit) and angle w, from rest:
    y[t] = (1 - r) (x[t] - x[t-2]) + 2 r cos(w) y[t-1] - r^2 y[t-2].
    """

    def __init__(self, bands):
        super().__init__()
        self.radius_logit = nn.Parameter(torch.full((bands,), 3.0))
        self.angle = nn.Parameter(torch.linspace(0.1, 3.0, bands))

    def forward(self, x):
        radius = self.radius_logit.sigmoid()
        gain, first, second = 1 - radius, 2 * radius * self.angle.cos(), -radius.square()
        differences = x - functional.pad(x, (2, 0))[:, :-2]
        last = older = energy = x.new_zeros(len(x), len(radius))
        for t in range(x.shape[1]):
            last, older = (gain * differences[:, t, None]).addcmul_(first, last).addcmul_(second, older), last
            energy = torch.addcmul(energy, last, last)
        return (energy / x.shape[1]).sqrt()


frames, samples, bands = 2048, 256, 64
# Sizes vary between trials, except under a judge that lacks the helper.
jitter = popcorn_pri.jitter_int if "popcorn_pri" in globals() else int


def get_inputs():
    return [torch.randn(jitter(frames), jitter(samples))]


def get_init_inputs():
    return [bands]
