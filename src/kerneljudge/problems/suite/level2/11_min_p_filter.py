import torch
from torch import nn


class Model(nn.Module):
    """The distribution from which a decoder samples, after a repetition penalty, a temperature and a min-p cut.

    p = softmax((logits - 0.5 counts) / temperature). Entries below 0.02 max(p) become 0, and the rest sum to 1.
    """

    def forward(self, logits, counts, temperatures):
        p = ((logits - 0.5 * counts.to(logits.dtype)) / temperatures[:, None]).softmax(-1)
        kept = p.masked_fill(p < 0.02 * p.amax(-1, keepdim=True), 0)
        return kept / kept.sum(-1, keepdim=True)


sequences, vocabulary = 64, 50257
# Sizes vary between trials, except under a judge that lacks the helper.
jitter = popcorn_pri.jitter_int if "popcorn_pri" in globals() else int


def get_inputs():
    batch = jitter(sequences)
    counts = (torch.randint(200, (batch, vocabulary), dtype=torch.int32) - 196).clamp(min=0)
    return [2 * torch.randn(batch, vocabulary), counts, 0.6 + torch.rand(batch).abs()]


def get_init_inputs():
    return []
