import torch
from torch import nn


class Model(nn.Module):
    """A block-sparse matrix times a dense one, with the same number of 32 x 32 blocks in each block row (blocked ELL).

    Block row i of y is the sum over s of blocks[i, s] times block row columns[i, s] of x. Columns may repeat.
    """

    def forward(self, blocks, columns, x):
        gathered = x.unflatten(0, (-1, blocks.shape[-1]))[columns.long()]
        return torch.einsum("isrc,iscn->irn", blocks, gathered).flatten(0, 1)


block_rows, blocks_per_row, features = 128, 12, 256
# Sizes vary between trials, except under a judge that lacks the helper.
jitter = popcorn_pri.jitter_int if "popcorn_pri" in globals() else int


def get_inputs():
    n, kept = jitter(block_rows), jitter(blocks_per_row)
    columns = torch.randint(n, (n, kept), dtype=torch.int32).sort().values
    return [torch.randn(n, kept, 32, 32), columns, torch.randn(32 * n, features)]


def get_init_inputs():
    return []
