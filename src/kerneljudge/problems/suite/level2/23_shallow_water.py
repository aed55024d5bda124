import torch
from torch import nn


class Model(nn.Module):
    """One finite-volume step of the shallow-water equations on a periodic grid, for the state q = (h, h u, h v).

    Along an axis with velocity w, the flux is F = w q, plus g h^2 / 2 in that axis's momentum, with g = 9.81. Between
    cells it is (F + F') / 2 - s (q' - q) / 2, where s is the larger of the two cells' |w| + sqrt(g h).
    The new state is q less 0.05 times the differences of those fluxes.
    """

    def forward(self, state):
        depth, change = state[0], 0
        for axis in (1, 2):
            velocity = state[axis] / depth
            flux = velocity * state
            flux[axis] += 9.81 * depth.square() / 2
            speed = velocity.abs() + (9.81 * depth).sqrt()
            speed = torch.maximum(speed, speed.roll(-1, axis - 1))
            between = (flux + flux.roll(-1, axis) - speed * (state.roll(-1, axis) - state)) / 2
            change = change + between - between.roll(1, axis)
        return state - 0.05 * change


height, width = 768, 1024
# Sizes vary between trials, except under a judge that lacks the helper.
jitter = popcorn_pri.jitter_int if "popcorn_pri" in globals() else int


def get_inputs():
    shape = jitter(height), jitter(width)
    depth = 1 + 0.4 * torch.randn(1, *shape).tanh()
    return [torch.cat([depth, depth * torch.randn(2, *shape).tanh()])]


def get_init_inputs():
    return []
