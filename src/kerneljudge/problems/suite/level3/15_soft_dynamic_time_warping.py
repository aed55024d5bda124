import math

import torch
from torch import nn
from torch.nn import functional


class Model(nn.Module):
    """The soft dynamic-time-warping distance between each pair of series.

    R[i, j] = |a[i] - b[j]|^2 - log(exp(-R[i-1, j]) + exp(-R[i, j-1]) + exp(-R[i-1, j-1])), with R[-1, -1] = 0 and
    R infinite elsewhere outside the table. The result is its last entry.
    """

    def forward(self, a, b):
        # Mirrored, so that the table's antidiagonals are diagonals.
        costs = (a[:, :, None] - b.flip(1)[:, None]).square().sum(-1)
        batch, n, m = costs.shape
        # Entry i + 1 of an antidiagonal holds -R in row i.
        older, last = (a.new_full((batch, n + 1), -math.inf) for _ in range(2))
        older[:, 0] = 0
        for total in range(n + m - 1):
            low, high = max(total - m + 1, 0), min(total + 1, n)
            paths = last[:, low:high].logaddexp(last[:, low + 1 : high + 1]).logaddexp(older[:, low:high])
            entries = paths - costs.diagonal(m - 1 - total, 1, 2)
            older, last = last, functional.pad(entries, (low + 1, n - high), value=-math.inf)
        return -last[:, n]


pairs, first_length, second_length, features = 128, 80, 96, 8
# Sizes vary between trials, except under a judge that lacks the helper.
jitter = popcorn_pri.jitter_int if "popcorn_pri" in globals() else int


def get_inputs():
    count = jitter(pairs)
    return [torch.randn(count, jitter(length), features) for length in (first_length, second_length)]


def get_init_inputs():
    return []
