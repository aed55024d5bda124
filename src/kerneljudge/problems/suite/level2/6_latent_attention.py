import math

import torch
from torch import nn


class Model(nn.Module):
    """One decoding step of multi-head latent attention, which caches a latent vector c and a rotary key per token.

    Head h has keys key_up[h] c and values value_up[h] c. Its scores are (q . key + q_rotary . k_rotary) / sqrt(d + r),
    for the two widths d and r, and y is their softmax times the values.
    """

    def __init__(self, heads, head_dim, latent_dim):
        super().__init__()
        self.key_up = nn.Parameter(torch.randn(heads, head_dim, latent_dim) / math.sqrt(latent_dim))
        self.value_up = nn.Parameter(torch.randn(heads, head_dim, latent_dim) / math.sqrt(latent_dim))

    def forward(self, q, q_rotary, latents, k_rotary):
        scores = torch.einsum("bhd,hdc->bhc", q, self.key_up) @ latents.mT + q_rotary @ k_rotary.mT
        weights = (scores / math.sqrt(q.shape[-1] + q_rotary.shape[-1])).softmax(-1)
        return torch.einsum("bhc,hdc->bhd", weights @ latents, self.value_up)


sequences, length, heads, head_dim, rotary_dim, latent_dim = 16, 1024, 16, 128, 64, 512
# Sizes vary between trials, except under a judge that lacks the helper.
jitter = popcorn_pri.jitter_int if "popcorn_pri" in globals() else int


def get_inputs():
    batch, n = jitter(sequences), jitter(length)
    queries = [torch.randn(batch, heads, head_dim), torch.randn(batch, heads, rotary_dim)]
    return [*queries, torch.randn(batch, n, latent_dim), torch.randn(batch, n, rotary_dim)]


def get_init_inputs():
    return [heads, head_dim, latent_dim]
