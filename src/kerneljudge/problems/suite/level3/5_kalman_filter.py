import math

import torch
from torch import nn


class Model(nn.Module):
    """The filtered means of many tracks under one linear Gaussian model, from mean 0 and covariance I.

    Each step predicts m = F m and P = F P F^T + 0.1 I. Then, for each sensor in turn, with its row h of `observation`,
    its reading z and its variance r: k = P h / (h . P h + r), m = m + k (z - h . m) and P = P - k (P h)^T.
    """

    def __init__(self, states, sensors):
        super().__init__()
        self.transition = nn.Parameter(0.8 * torch.eye(states) + 0.05 * torch.randn(states, states))
        self.observation = nn.Parameter(torch.randn(sensors, states) / math.sqrt(states))

    def forward(self, readings, variances):
        identity = torch.eye(len(self.transition), dtype=readings.dtype, device=readings.device)
        mean, covariance, means = readings.new_zeros(len(readings), len(identity)), identity, []
        for t in range(readings.shape[1]):
            mean = mean @ self.transition.T
            covariance = self.transition @ covariance @ self.transition.T + 0.1 * identity
            for sensor, h in enumerate(self.observation):
                projected = covariance @ h
                gain = projected / (projected @ h + variances[:, t, sensor])[:, None]
                mean = mean + gain * (readings[:, t, sensor] - mean @ h)[:, None]
                covariance = covariance - gain[..., None] * projected[..., None, :]
            means.append(mean)
        return torch.stack(means, 1)


tracks, steps, states, sensors = 4096, 24, 6, 3
# Sizes vary between trials, except under a judge that lacks the helper.
jitter = popcorn_pri.jitter_int if "popcorn_pri" in globals() else int


def get_inputs():
    shape = jitter(tracks), jitter(steps), sensors
    return [torch.randn(shape), 0.2 + torch.rand(shape).abs()]


def get_init_inputs():
    return [states, sensors]
