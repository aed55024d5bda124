import torch
from torch import nn


class Model(nn.Module):
    """One collision and streaming step of the D2Q9 lattice Boltzmann method, on a periodic grid f[direction, y, x].

    With density rho = sum f and velocity u = sum c f / rho, the equilibrium of direction c with weight w is
    w rho (1 + 3 c.u + 4.5 (c.u)^2 - 1.5 u.u). Each f moves 1.2 times its distance towards it, and then shifts by c.
    """

    def __init__(self):
        super().__init__()
        self.directions = [(y, x) for y in (-1, 0, 1) for x in (-1, 0, 1)]
        self.register_buffer("velocities", torch.tensor(self.directions).float())
        self.register_buffer("weights", torch.tensor([1, 4, 1, 4, 16, 4, 1, 4, 1]).view(9, 1, 1) / 36)

    def forward(self, f):
        density = f.sum(0)
        u = torch.einsum("qa,qyx->ayx", self.velocities, f) / density
        along = torch.einsum("qa,ayx->qyx", self.velocities, u)
        equilibrium = self.weights * density * (1 + 3 * along + 4.5 * along.square() - 1.5 * u.square().sum(0))
        collided = f + 1.2 * (equilibrium - f)
        return torch.stack([plane.roll(c, (0, 1)) for plane, c in zip(collided, self.directions, strict=True)])


height, width = 512, 768
# Sizes vary between trials, except under a judge that lacks the helper.
jitter = popcorn_pri.jitter_int if "popcorn_pri" in globals() else int


def get_inputs():
    at_rest = torch.tensor([1, 4, 1, 4, 16, 4, 1, 4, 1]).view(9, 1, 1) / 36
    return [at_rest * (1 + 0.3 * torch.randn(9, jitter(height), jitter(width)).tanh())]


def get_init_inputs():
    return []
