import torch
from torch import nn


class Model(nn.Module):
    """The loss of a conditional variational autoencoder on data x with one-hot labels y.

    The encoder maps (x, y) to mu and logvar. With one draw of standard normal noise, z = mu + exp(logvar / 2) noise,
    and the decoder maps (z, y) to x'. It returns three scalars: reconstruction + divergence, reconstruction and
    divergence. Those are the batch's means of |x' - x|^2 and of sum(mu^2 + exp(logvar) - logvar - 1) / 2.
    """

    def __init__(self, input_dim, label_dim, hidden_dim, latent_dim):
        super().__init__()
        self.enc = nn.Sequential(nn.Linear(input_dim + label_dim, hidden_dim), nn.ReLU())
        self.enc_mu = nn.Linear(hidden_dim, latent_dim)
        self.enc_logvar = nn.Linear(hidden_dim, latent_dim)
        self.dec = nn.Sequential(
            nn.Linear(latent_dim + label_dim, hidden_dim), nn.ReLU(), nn.Linear(hidden_dim, input_dim)
        )

    def forward(self, x, y):
        hidden = self.enc(torch.cat([x, y], 1))
        mu, logvar = self.enc_mu(hidden), self.enc_logvar(hidden)
        z = mu + (logvar / 2).exp() * torch.randn_like(mu)
        reconstruction = (self.dec(torch.cat([z, y], 1)) - x).square().sum() / len(x)
        divergence = (mu.square() + logvar.exp() - logvar - 1).sum() / (2 * len(x))
        return reconstruction + divergence, reconstruction, divergence


batch_size, input_dim, label_dim, hidden_dim, latent_dim = 128, 256, 10, 128, 32
# Sizes vary between trials, except under a judge that lacks the helper.
jitter = popcorn_pri.jitter_int if "popcorn_pri" in globals() else int


def get_inputs():
    batch = jitter(batch_size)
    return [torch.randn(batch, input_dim), torch.eye(label_dim)[torch.randint(label_dim, (batch,))]]


def get_init_inputs():
    return [input_dim, label_dim, hidden_dim, latent_dim]
