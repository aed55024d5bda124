import torch
from torch import nn


class Model(nn.Module):
    """Sparse matrix times dense matrix, in CSR form.

    y[i, :] = sum of values[e] * x[columns[e], :] over starts[i] <= e < starts[i+1].
    Rows may be empty. Columns are unsorted and may repeat.
    """

    def forward(self, starts, columns, values, x):
        rows = torch.repeat_interleave(starts.long().diff(), output_size=len(columns))
        return x.new_zeros(len(starts) - 1, x.shape[1]).index_add_(0, rows, values[:, None] * x[columns.long()])


size, mean_row_length, features = 16384, 12, 64
# Sizes vary between trials, except under a judge that lacks the helper.
jitter = popcorn_pri.jitter_int if "popcorn_pri" in globals() else int


def get_inputs():
    n = jitter(size)
    entries = n * mean_row_length
    cuts = torch.randint(entries + 1, (n - 1,), dtype=torch.int32).sort().values
    starts = torch.cat([cuts.new_zeros(1), cuts, cuts.new_full((1,), entries)])
    return [starts, torch.randint(n, (entries,), dtype=torch.int32), torch.randn(entries), torch.randn(n, features)]


def get_init_inputs():
    return []
