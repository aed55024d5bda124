import torch
from torch import nn


class Model(nn.Module):
    """The approximate orthogonalisation of wide matrices that the Muon optimiser uses.

    X starts as G / (|G| + 1e-7), in the Frobenius norm. Five times: A = X X^T, X = 3.4445 X + (2.0315 A A - 4.775 A) X.
    """

    def forward(self, gradients):
        x = gradients / (torch.linalg.matrix_norm(gradients, keepdim=True) + 1e-7)
        for _ in range(5):
            gram = x @ x.mT
            x = 3.4445 * x + (2.0315 * gram @ gram - 4.775 * gram) @ x
        return x


matrices, rows, columns = 4, 256, 768
# Sizes vary between trials, except under a judge that lacks the helper.
jitter = popcorn_pri.jitter_int if "popcorn_pri" in globals() else int


def get_inputs():
    return [torch.randn(matrices, jitter(rows), jitter(columns))]


def get_init_inputs():
    return []
