"""Pre-training of a byte-level GPT on the source of Python's standard library."""

import itertools
from functools import partial

import torch

from muon_adamw.tools.training.model import ByteGPT, next_byte_loss
from muon_adamw.tools.training.text import Text

from ..task import OptimizerClass, Scores, Task
from ..training import train

TEST_BATCHES = 32


def pretrain(
    optimizer_class: OptimizerClass,
    lr: float,
    seed: int,
    *,
    steps: int,
    windows: int,
    width: int = 64,
) -> Scores:
    text = Text()
    torch.manual_seed(seed)
    model = ByteGPT(layers=2, width=width)
    optimizer = optimizer_class(model.parameters(), lr=lr, betas=(0.9, 0.95), weight_decay=0.1)
    batches = ((x[:windows], y[:windows]) for x, y in text.batches("train", seed))
    train(model, optimizer, lambda: next_byte_loss(model, next(batches)), steps)
    with torch.no_grad():
        held_out = itertools.islice(text.batches("test", 0), TEST_BATCHES)
        return {"loss": torch.stack([next_byte_loss(model, b) for b in held_out]).mean().item()}


TASK = Task("GPT, pre-training", partial(pretrain, steps=300, windows=8), first_lr=1e-2)
