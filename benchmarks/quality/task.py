"""What a task is."""

from collections.abc import Callable
from dataclasses import dataclass

from torch.optim import Optimizer

# Called as `torch.optim.AdamW` is.
OptimizerClass = Callable[..., Optimizer]
Scores = dict[str, float]


@dataclass(frozen=True)
class Task:
    """`run(optimizer_class, lr, seed)` trains a model and scores it on held-out data.

    The score named `metric` decides, and any others are reported beside it. The seed fixes the
    initial weights and the batches, so every contestant sees the same ones.
    """

    title: str
    run: Callable[[OptimizerClass, float, int], Scores]
    # Tuning starts here, and moves by factors of three.
    first_lr: float
    seeds: int = 3
    metric: str = "loss"
    higher_is_better: bool = False
    # Distributions besides PyTorch whose code or data the scores depend on.
    packages: tuple[str, ...] = ()
