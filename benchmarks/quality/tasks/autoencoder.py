"""A variational autoencoder on Fashion-MNIST, trained as the plainest script would.

There is no warm-up, decay of the rate or clipping. The loss is the negative evidence lower bound,
in nats per image.
"""

from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..data.fashion_mnist import fashion_mnist
from ..task import OptimizerClass, Scores, Task
from ..training import shuffled_batches, train

STEPS, BATCH, PIXELS, WIDTH, LATENT, HELD_OUT = 500, 64, 784, 128, 16, 5000


class Autoencoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Linear(PIXELS, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU()
        )
        self.mean = nn.Linear(WIDTH, LATENT)
        self.log_variance = nn.Linear(WIDTH, LATENT)
        self.decoder = nn.Sequential(
            nn.Linear(LATENT, WIDTH),
            nn.ReLU(),
            nn.Linear(WIDTH, WIDTH),
            nn.ReLU(),
            nn.Linear(WIDTH, PIXELS),
        )

    def forward(self, images: Tensor, generator: torch.Generator) -> Tensor:
        hidden = self.encoder(images)
        mean, log_variance = self.mean(hidden), self.log_variance(hidden)
        noise = torch.randn(mean.shape, generator=generator)
        logits = self.decoder(mean + (log_variance / 2).exp() * noise)
        reconstruction = F.binary_cross_entropy_with_logits(logits, images, reduction="sum")
        divergence = (mean.square() + log_variance.exp() - log_variance - 1).sum() / 2
        return (reconstruction + divergence) / len(images)


@cache
def intensities(split: str) -> Tensor:
    """Flat images, with pixels from 0 to 1."""
    images = fashion_mnist(split)[0].flatten(1)
    low, high = images.aminmax()
    return (images - low).div_(high - low)


def run(optimizer_class: OptimizerClass, lr: float, seed: int) -> Scores:
    images = intensities("train")
    generator = torch.manual_seed(seed)
    model = Autoencoder()
    optimizer = optimizer_class(model.parameters(), lr=lr)
    batches = shuffled_batches(len(images), BATCH, seed)
    losses = (model(images[batch], generator) for batch in batches)
    train(model, optimizer, losses.__next__, STEPS, schedule=False, clip=False)
    with torch.no_grad():
        held_out = intensities("t10k")[:HELD_OUT]
        return {"loss": model(held_out, torch.Generator().manual_seed(0)).item()}


TASK = Task("Autoencoder", run, first_lr=1e-2)
