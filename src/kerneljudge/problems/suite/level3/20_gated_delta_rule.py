import torch
from torch import nn
from torch.nn import functional


class Model(nn.Module):
    """Linear attention with the gated delta rule, on inputs [time, head, ...], with a matrix state S that starts at 0.

    Queries and keys are scaled to unit length. Each step does S = decay S, then S = S + beta k (v - S^T k)^T, and
    reads y = S^T q.
    """

    def forward(self, q, k, v, decay, beta):
        q, k = functional.normalize(q, dim=-1), functional.normalize(k, dim=-1)
        state, readings = q.new_zeros(*k.shape[1:], v.shape[-1]), []
        for t in range(len(q)):
            state = decay[t, :, None, None] * state
            correction = beta[t, :, None, None] * (v[t, :, None] - k[t, :, None] @ state)
            state = torch.addcmul(state, k[t, :, :, None], correction)
            readings.append(q[t, :, None] @ state)
        return torch.stack(readings)[:, :, 0]


length, heads, head_dim = 128, 64, 64
# Sizes vary between trials, except under a judge that lacks the helper.
jitter = popcorn_pri.jitter_int if "popcorn_pri" in globals() else int


def get_inputs():
    n = jitter(length)
    gates = [(3 + torch.randn(n, heads)).sigmoid(), torch.randn(n, heads).sigmoid()]
    return [*(torch.randn(n, heads, head_dim) for _ in range(3)), *gates]


def get_init_inputs():
    return []
