import torch
from torch import nn


class Model(nn.Module):
    """The log-likelihood of each row of counts k under negative binomials with means m and a dispersion r per column.

    y = sum over columns of lgamma(k + r) - lgamma(r) - lgamma(k + 1) + r log(r / (r + m)) + k log(m / (r + m)).
    """

    def __init__(self, genes):
        super().__init__()
        self.log_dispersion = nn.Parameter(torch.randn(genes))

    def forward(self, counts, log_mean):
        k, r = counts.to(log_mean.dtype), self.log_dispersion.exp()
        log_total = torch.logaddexp(self.log_dispersion, log_mean)
        ways = (k + r).lgamma() - r.lgamma() - (k + 1).lgamma()
        return (ways + r * (self.log_dispersion - log_total) + k * (log_mean - log_total)).sum(-1)


cells, genes = 1024, 2000
# Sizes vary between trials, except under a judge that lacks the helper.
jitter = popcorn_pri.jitter_int if "popcorn_pri" in globals() else int


def get_inputs():
    shape = jitter(cells), genes
    return [torch.randint(30, shape, dtype=torch.int32), 2 + torch.randn(shape)]


def get_init_inputs():
    return [genes]
