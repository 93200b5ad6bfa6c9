"""A convolutional network with batch normalisation, from scratch on Fashion-MNIST."""

import torch
from torch import nn
from torch.nn import functional as F

from ..data.fashion_mnist import fashion_mnist
from ..task import OptimizerClass, Scores, Task
from ..training import classification_scores, shuffled_batches, train

STEPS, BATCH, HELD_OUT = 300, 32, 3000


def convolution(inputs: int, outputs: int, stride: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(),
    )


def run(optimizer_class: OptimizerClass, lr: float, seed: int) -> Scores:
    images, labels = fashion_mnist("train")
    torch.manual_seed(seed)
    model = nn.Sequential(
        convolution(1, 16, stride=2),
        convolution(16, 32, stride=2),
        convolution(32, 32, stride=1),
        convolution(32, 64, stride=2),
        convolution(64, 64, stride=1),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(64, 10),
    )
    optimizer = optimizer_class(model.parameters(), lr=lr)
    batches = shuffled_batches(len(images), BATCH, seed)
    losses = (F.cross_entropy(model(images[batch]), labels[batch]) for batch in batches)
    train(model, optimizer, losses.__next__, STEPS, clip=False)
    return classification_scores(model, *(part[:HELD_OUT] for part in fashion_mnist("t10k")))


TASK = Task("CNN", run, first_lr=1e-2)
