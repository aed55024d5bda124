import torch
from torch import nn


class Model(nn.Module):
    """For each symmetric positive-definite matrix A, the lower-triangular L with L L^T = A and a positive diagonal."""

    def forward(self, matrices):
        return torch.linalg.cholesky_ex(matrices).L


batch, size = 1024, 48
# Sizes vary between trials, except under a judge that lacks the helper.
jitter = popcorn_pri.jitter_int if "popcorn_pri" in globals() else int


def get_inputs():
    n = jitter(size)
    factors = torch.randn(jitter(batch), n, n)
    return [factors @ factors.mT / n + torch.eye(n)]


def get_init_inputs():
    return []
