import torch
from torch import nn
from torch.nn import functional


class Model(nn.Module):
    """The best local alignment score of each pair of sequences. A gap costs 11 for its first letter, then 1 each.

    H[i, j] = max(0, H[i-1, j-1] + substitution[a[i], b[j]], E[i, j], F[i, j]), where
    E[i, j] = max(H[i-1, j] - 11, E[i-1, j] - 1) and F[i, j] = max(H[i, j-1] - 11, F[i, j-1] - 1).
    The score is the largest H.
    """

    def __init__(self, letters):
        super().__init__()
        scores = torch.randn(letters, letters)
        self.substitution = nn.Parameter(scores + scores.T + 7 * torch.eye(letters) - 1)

    def forward(self, a, b):
        a, b = a.long(), b.long()
        row = best = vertical = self.substitution.new_zeros(b.shape)
        columns = torch.arange(b.shape[1], device=b.device).to(row.dtype)
        for i in range(a.shape[1]):
            vertical = torch.maximum(row - 11, vertical - 1)
            matched = functional.pad(row[:, :-1], (1, 0)) + self.substitution[a[:, i, None], b]
            row = torch.maximum(matched, vertical).relu()
            # The best gap along the row is a running maximum. One of no letters costs 10, and so never wins.
            row = torch.maximum(row, (row + columns).cummax(1).values - columns - 10)
            best = torch.maximum(best, row)
        return best.amax(1)


pairs, query_length, target_length, letters = 256, 96, 256, 20
# Sizes vary between trials, except under a judge that lacks the helper.
jitter = popcorn_pri.jitter_int if "popcorn_pri" in globals() else int


def get_inputs():
    count, lengths = jitter(pairs), (jitter(query_length), jitter(target_length))
    return [torch.randint(letters, (count, length), dtype=torch.int32) for length in lengths]


def get_init_inputs():
    return [letters]
