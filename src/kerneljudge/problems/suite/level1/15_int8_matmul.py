import torch
from torch import nn


class Model(nn.Module):
    """A product of 8-bit integers with a scale for each row and column: y = (a b^T) * a_scale[:, None] * b_scale.

    The sums stay below 2^24, so float32 and int32 both hold them exactly.
    """

    def forward(self, a, b, a_scale, b_scale):
        return (a.float() @ b.float().T).to(a_scale.dtype) * a_scale[:, None] * b_scale


tokens, inputs, outputs = 1024, 1024, 2048
# Sizes vary between trials, except under a judge that lacks the helper.
jitter = popcorn_pri.jitter_int if "popcorn_pri" in globals() else int


def get_inputs():
    m = jitter(tokens)
    a, b = (torch.randint(-127, 128, (rows, inputs), dtype=torch.int8) for rows in (m, outputs))
    return [a, b, (1 + torch.rand(m).abs()) / 256, (1 + torch.rand(outputs).abs()) / 256]


def get_init_inputs():
    return []
