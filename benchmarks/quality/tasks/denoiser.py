"""A small U-Net that predicts the noise added to Fashion-MNIST images, as in diffusion models."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..data.fashion_mnist import fashion_mnist
from ..task import OptimizerClass, Scores, Task
from ..training import shuffled_batches, train

STEPS, BATCH, WIDTH, HELD_OUT = 200, 8, 16, 500


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(4, width)
        self.convolution = nn.Conv2d(width, width, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.convolution(F.silu(self.norm(x)))


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Conv2d(2, WIDTH, 3, padding=1)
        self.coarse = nn.Sequential(
            nn.Conv2d(WIDTH, 2 * WIDTH, 4, stride=2, padding=1),
            Block(2 * WIDTH),
            Block(2 * WIDTH),
            nn.Conv2d(2 * WIDTH, WIDTH, 1),
            nn.Upsample(scale_factor=2),
        )
        self.fine = Block(WIDTH)
        self.head = nn.Conv2d(WIDTH, 1, 3, padding=1)

    def forward(self, noisy: Tensor, level: Tensor) -> Tensor:
        skip = self.stem(torch.cat([noisy, level.expand_as(noisy)], dim=1))
        return self.head(F.silu(self.fine(skip + self.coarse(skip))))


def noise_loss(model: UNet, images: Tensor, generator: torch.Generator) -> Tensor:
    angle = torch.rand(len(images), 1, 1, 1, generator=generator) * math.pi / 2
    noise = torch.randn(images.shape, generator=generator)
    return F.mse_loss(model(angle.cos() * images + angle.sin() * noise, angle), noise)


def run(optimizer_class: OptimizerClass, lr: float, seed: int) -> Scores:
    images, _ = fashion_mnist("train")
    generator = torch.manual_seed(seed)
    model = UNet()
    optimizer = optimizer_class(model.parameters(), lr=lr)
    batches = shuffled_batches(len(images), BATCH, seed)
    train(model, optimizer, lambda: noise_loss(model, images[next(batches)], generator), STEPS)
    with torch.no_grad():
        held_out = fashion_mnist("t10k")[0][:HELD_OUT]
        return {"loss": noise_loss(model, held_out, torch.Generator().manual_seed(0)).item()}


TASK = Task("Denoiser", run, first_lr=1e-2)
