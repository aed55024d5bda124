import math

import torch
from torch import nn


class Model(nn.Module):
    """Causal attention within each of several documents packed into one sequence, with ALiBi distance penalties.

    s[h, i, j] = q[h, i] . k[h, j] / sqrt(d) - 2^(-8 (h + 1) / heads) (i - j), and y = softmax(s) v over the
    j <= i with documents[j] = documents[i]. `documents` never decreases.
    """

    def forward(self, q, k, v, documents):
        heads, length, head_dim = q.shape
        places = torch.arange(length, device=q.device)
        distance = places[:, None] - places
        slopes = torch.exp2(-8 * torch.arange(1, heads + 1, device=q.device).to(q.dtype) / heads)
        scores = q @ k.mT / math.sqrt(head_dim) - slopes[:, None, None] * distance
        hidden = (distance < 0) | (documents[:, None] != documents)
        return scores.masked_fill(hidden, -math.inf).softmax(-1) @ v


heads, length, head_dim, document_count = 8, 1024, 64, 6
# Sizes vary between trials, except under a judge that lacks the helper.
jitter = popcorn_pri.jitter_int if "popcorn_pri" in globals() else int


def get_inputs():
    n = jitter(length)
    cuts = torch.randint(n, (document_count - 1,))
    documents = (torch.arange(n)[:, None] >= cuts).sum(1, dtype=torch.int32)
    return [*(torch.randn(heads, n, head_dim) for _ in range(3)), documents]


def get_init_inputs():
    return []
