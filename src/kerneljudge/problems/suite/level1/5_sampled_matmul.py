import torch
from torch import nn


class Model(nn.Module):
    """A dense product, evaluated only at listed entries (SDDMM).

    y[e] = dot(a[rows[e]], b[columns[e]]). Rows are sorted.
    """

    def forward(self, a, b, rows, columns):
        return (a[rows.long()] * b[columns.long()]).sum(-1)


nodes, edges, features = 16384, 150000, 64
# Sizes vary between trials, except under a judge that lacks the helper.
jitter = popcorn_pri.jitter_int if "popcorn_pri" in globals() else int


def get_inputs():
    n = jitter(nodes)
    rows, columns = torch.randint(n, (2, jitter(edges)), dtype=torch.int32)
    return [torch.randn(n, features), torch.randn(n, features), rows.sort().values, columns.clone()]


def get_init_inputs():
    return []
