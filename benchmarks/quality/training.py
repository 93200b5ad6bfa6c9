"""The training loop and the scores that the supervised tasks share."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import Optimizer

from .task import Scores


def train(
    model: nn.Module,
    optimizer: Optimizer,
    next_loss: Callable[[], Tensor],
    steps: int,
    *,
    schedule: bool = True,
    clip: bool = True,
) -> None:
    """Leaves the model in evaluation mode. A non-finite loss raises `FloatingPointError`.

    The schedule warms up for a tenth of the steps, then falls linearly to zero.
    """
    warmup = math.ceil(steps / 10)

    def factor(step: int) -> float:
        return min((step + 1) / warmup, (steps - step) / (steps - warmup)) if schedule else 1.0

    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
    model.train()
    for step in range(steps):
        loss = next_loss()
        if not loss.isfinite():
            raise FloatingPointError(f"the training loss is {loss.item()} at step {step}")
        loss.backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    model.eval()


def shuffled_batches(count: int, size: int, seed: int) -> Iterator[Tensor]:
    """Endless batches of indices below `count`, shuffled anew for each epoch."""
    generator = torch.Generator().manual_seed(seed)
    while True:
        yield from torch.randperm(count, generator=generator)[: count - count % size].split(size)


@torch.no_grad()
def classification_scores(
    predict: Callable[[Tensor], Tensor], inputs: Tensor, labels: Tensor
) -> Scores:
    logits = torch.cat([predict(batch) for batch in inputs.split(100)])
    return {
        "loss": F.cross_entropy(logits, labels).item(),
        "error rate": (logits.argmax(-1) != labels).float().mean().item(),
    }
