"""A task of your own for `muon-adamw compare`: a perceptron learns a random network's labels.

muon-adamw compare examples.compare_task:task
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

FEATURES, CLASSES, WIDTH = 32, 10, 96


def make_model() -> nn.Module:
    return nn.Sequential(
        nn.Linear(FEATURES, WIDTH),
        nn.GELU(),
        nn.Linear(WIDTH, WIDTH),
        nn.GELU(),
        nn.Linear(WIDTH, CLASSES),
    )


def loss(model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
    inputs, labels = batch
    return nn.functional.cross_entropy(model(inputs), labels)


def accuracy(model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
    inputs, labels = batch
    return (model(inputs).argmax(dim=1) == labels).float().mean()


def task() -> dict[str, Any]:
    generator = torch.Generator().manual_seed(0)
    first = torch.randn(FEATURES, WIDTH, generator=generator) / FEATURES**0.5
    second = torch.randn(WIDTH, CLASSES, generator=generator)
    splits = {}
    for split, size in {"train": 32_768, "validation": 2048, "test": 2048}.items():
        inputs = torch.randn(size, FEATURES, generator=generator)
        splits[split] = TensorDataset(inputs, ((inputs @ first).sin() @ second).argmax(dim=1))

    def batches(split: str, seed: int) -> DataLoader[Any]:
        order = torch.Generator().manual_seed(seed)
        return DataLoader(splits[split], batch_size=128, shuffle=True, generator=order)

    return {
        "make_model": make_model,
        "batches": batches,
        "loss": loss,
        "metric": accuracy,
        "higher_is_better": True,
        "steps": 300,
    }
