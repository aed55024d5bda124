import math

import torch
from torch import nn


class Model(nn.Module):
    """One decoding step of grouped-query attention over a paged cache.

    Token t of sequence b lies at [page_table[b, t // 16], t % 16] of the caches, which are [page, slot, group, d].
    y[b, g, h] = softmax(q[b, g, h] k^T / sqrt(d)) v over the first lengths[b] tokens, of which there is at least one.
    """

    def forward(self, q, key_cache, value_cache, page_table, lengths):
        k, v = (cache[page_table.long()].flatten(1, 2).transpose(1, 2) for cache in (key_cache, value_cache))
        scores = q @ k.mT / math.sqrt(q.shape[-1])
        unused = torch.arange(k.shape[2], device=q.device) >= lengths[:, None, None, None]
        return scores.masked_fill(unused, -math.inf).softmax(-1) @ v


sequences, pages_per_sequence, groups, heads_per_group, head_dim = 16, 48, 4, 4, 128
# Sizes vary between trials, except under a judge that lacks the helper.
jitter = popcorn_pri.jitter_int if "popcorn_pri" in globals() else int


def get_inputs():
    batch, pages = jitter(sequences), jitter(pages_per_sequence)
    q = torch.randn(batch, groups, heads_per_group, head_dim)
    caches = [torch.randn(batch * pages, 16, groups, head_dim) for _ in range(2)]
    page_table = torch.randperm(batch * pages, dtype=torch.int32).view(batch, pages)
    return [q, *caches, page_table, torch.randint(1, 16 * pages + 1, (batch,), dtype=torch.int32)]


def get_init_inputs():
    return []
