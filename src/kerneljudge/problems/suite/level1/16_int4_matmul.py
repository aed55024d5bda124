import torch
from torch import nn


class Model(nn.Module):
    """A few tokens times 4-bit weights: y = x w^T, with w[n, k] = (q[n, k] - 8) * scales[n, k // 128].

    Byte j of a row of `packed` holds q[2j] in its low four bits and q[2j + 1] in its high four.
    """

    def forward(self, x, packed, scales):
        packed = packed.to(torch.uint8)
        levels = torch.stack([packed & 15, packed >> 4], -1).to(x.dtype) - 8
        weights = levels.view(*scales.shape, -1) * scales[..., None]
        return x @ weights.flatten(1).T


tokens, inputs, outputs = 16, 4096, 2048
# Sizes vary between trials, except under a judge that lacks the helper.
jitter = popcorn_pri.jitter_int if "popcorn_pri" in globals() else int


def get_inputs():
    packed = torch.randint(256, (outputs, inputs // 2), dtype=torch.uint8)
    return [torch.randn(jitter(tokens), inputs), packed, (1 + torch.rand(outputs, inputs // 128).abs()) / 256]


def get_init_inputs():
    return []
