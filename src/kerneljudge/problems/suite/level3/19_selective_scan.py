import torch
from torch import nn
from torch.nn import functional


class Model(nn.Module):
    """Mamba's selective state-space scan, with a state h[channel, n] that starts at 0.

    With step = softplus(delta[t]) for each channel: h = exp(-step exp(log_rate)) h + step x[t] b[t], and
    y[t] = (h . c[t] + skip x[t]) silu(gate[t]).
    """

    def __init__(self, width, state_dim):
        super().__init__()
        self.log_rate = nn.Parameter(torch.arange(1.0, state_dim + 1).log().repeat(width, 1))
        self.skip = nn.Parameter(torch.ones(width))

    def forward(self, x, delta, b, c, gate):
        steps, rate = functional.softplus(delta)[..., None], -self.log_rate.exp()
        pushes, state, readings = steps * x[..., None], x.new_zeros(len(x), *rate.shape), []
        for t in range(x.shape[1]):
            state = torch.addcmul((steps[:, t] * rate).exp() * state, pushes[:, t], b[:, t, None])
            readings.append(state @ c[:, t, :, None])
        return (torch.stack(readings, 1)[..., 0] + self.skip * x) * functional.silu(gate)


batch, length, width, state_dim = 4, 192, 1024, 16
# Sizes vary between trials, except under a judge that lacks the helper.
jitter = popcorn_pri.jitter_int if "popcorn_pri" in globals() else int


def get_inputs():
    n = jitter(length)
    x, delta, gate = (torch.randn(batch, n, width) for _ in range(3))
    return [x, delta - 3, torch.randn(batch, n, state_dim), torch.randn(batch, n, state_dim), gate]


def get_init_inputs():
    return [width, state_dim]
