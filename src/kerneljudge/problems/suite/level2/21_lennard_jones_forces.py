import torch
from torch import nn


class Model(nn.Module):
    """Lennard-Jones forces from neighbour lists, in a periodic box with the given side lengths, in reduced units.

    f[i] = sum_j (g(r) - g(2.5)) d / r over the listed j with r < 2.5. Here d is the nearest image of x[i] - x[j],
    r = |d| and g(r) = 48 / r^13 - 24 / r^7. The shift by g(2.5) makes the force continuous at the cutoff.
    """

    def forward(self, positions, neighbours, box):
        offsets = positions[:, None] - positions[neighbours.long()]
        offsets = offsets - box * (offsets / box).round()
        r = offsets.norm(dim=-1, keepdim=True)
        strength = 48 / r**13 - 24 / r**7 - (48 / 2.5**13 - 24 / 2.5**7)
        return (strength.masked_fill(r >= 2.5, 0) * offsets / r).sum(1)


side, spacing = 28, 1.15
# Sizes vary between trials, except under a judge that lacks the helper.
jitter = popcorn_pri.jitter_int if "popcorn_pri" in globals() else int


def get_inputs():
    # A shaken cubic lattice, in which each atom lists the 26 around it.
    n = jitter(side)
    sites = torch.cartesian_prod(*[torch.arange(n)] * 3)
    steps = torch.cartesian_prod(*[torch.arange(-1, 2)] * 3)
    around = (sites[:, None] + torch.cat([steps[:13], steps[14:]])) % n
    neighbours = ((around[..., 0] * n + around[..., 1]) * n + around[..., 2]).int()
    return [spacing * sites + 0.12 * torch.randn(n**3, 3).tanh(), neighbours, torch.full((3,), spacing * n)]


def get_init_inputs():
    return []
