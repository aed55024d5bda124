import torch
from torch import nn


class Model(nn.Module):
    """The forward-backward algorithm: each state's posterior probability at each step of a hidden Markov model.

    With A = softmax(transition_logits) by rows and likelihoods e = exp(log_emissions[batch, step, state]): alpha[0] =
    softmax(start_logits) e[0], alpha[t] = (alpha[t-1] A) e[t], beta[last] = 1, beta[t] = A (e[t+1] beta[t+1]). The
    result is alpha beta, scaled to sum to 1 over the states.
    """

    def __init__(self, states):
        super().__init__()
        self.start_logits = nn.Parameter(torch.randn(states))
        self.transition_logits = nn.Parameter(2 * torch.randn(states, states))

    def forward(self, log_emissions):
        transition, emissions = self.transition_logits.softmax(1), log_emissions.softmax(-1).unbind(1)
        alphas, betas = [self.start_logits.softmax(0) * emissions[0]], [torch.ones_like(emissions[0])]
        for early, late in zip(emissions[1:], emissions[:0:-1], strict=True):
            alpha, beta = (alphas[-1] @ transition) * early, (betas[-1] * late) @ transition.T
            alphas.append(alpha / alpha.sum(1, keepdim=True))
            betas.append(beta / beta.sum(1, keepdim=True))
        joint = torch.stack(alphas, 1) * torch.stack(betas[::-1], 1)
        return joint / joint.sum(-1, keepdim=True)


batch, steps, states = 256, 96, 64
# Sizes vary between trials, except under a judge that lacks the helper.
jitter = popcorn_pri.jitter_int if "popcorn_pri" in globals() else int


def get_inputs():
    return [2 * torch.randn(jitter(batch), jitter(steps), states)]


def get_init_inputs():
    return [states]
