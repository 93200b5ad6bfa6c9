"""A regression so small that a whole comparison takes a moment."""

import torch
from torch import nn

from muon_adamw import Grid

FIXED = Grid([0.01], [0.1])


def make_model():
    return nn.Sequential(
        nn.Linear(4, 8), nn.Tanh(), nn.Dropout(0.1), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2)
    )


def batches(split, seed):
    generator = torch.Generator().manual_seed(
        3 * seed + ["train", "validation", "test"].index(split)
    )
    inputs = torch.randn(4, 16, 4, generator=generator)
    return [{"inputs": x, "targets": x[:, :2].sin(), "split": split} for x in inputs]


def loss(model, batch):
    return nn.functional.mse_loss(model(batch["inputs"]), batch["targets"])


def task(**changes):
    grids = {"adamw_grid": FIXED, "muon_grid": FIXED}
    functions = {"make_model": make_model, "batches": batches, "loss": loss}
    return {**functions, **grids, "steps": 6, "seeds": 2, "progress": False, **changes}
