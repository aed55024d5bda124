import torch
from torch import nn


class Model(nn.Module):
    """Rounds to 8 bits with one power-of-two scale for each 32 values in a row, as the MXINT8 format does.

    With s = 2^(floor(log2(max |x|)) - 6) over the block, y = s * clamp(round(x / s), -127, 127). Ties go to even.
    """

    def forward(self, x):
        blocks = x.unflatten(-1, (-1, 32))
        largest = blocks.abs().amax(-1, keepdim=True).clamp(min=2**-14)
        scale = largest / torch.frexp(largest).mantissa / 128
        return ((blocks / scale).round().clamp(-127, 127) * scale).flatten(-2)


tokens, width = 1024, 4096
# Sizes vary between trials, except under a judge that lacks the helper.
jitter = popcorn_pri.jitter_int if "popcorn_pri" in globals() else int


def get_inputs():
    return [torch.randn(jitter(tokens), width)]


def get_init_inputs():
    return []
