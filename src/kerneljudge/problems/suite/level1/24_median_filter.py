import torch
from torch import nn
from torch.nn import functional


class Model(nn.Module):
    """The median of each 3 x 3 window of each image. Pixels beyond the border repeat the nearest one."""

    def forward(self, images):
        padded = functional.pad(images, (1, 1, 1, 1), mode="replicate")
        return padded.unfold(1, 3, 1).unfold(2, 3, 1).flatten(-2).median(-1).values


batch, height, width = 3, 480, 640
# Sizes vary between trials, except under a judge that lacks the helper.
jitter = popcorn_pri.jitter_int if "popcorn_pri" in globals() else int


def get_inputs():
    return [torch.rand(batch, jitter(height), jitter(width))]


def get_init_inputs():
    return []
