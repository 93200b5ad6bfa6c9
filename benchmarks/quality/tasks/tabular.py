"""An MLP that predicts the log price of diamonds, trained as the plainest script would.

There is no warm-up, decay of the rate or clipping, so nothing hides a step that is too long.
"""

import csv
from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..data.shipped import shipped_text
from ..task import OptimizerClass, Scores, Task
from ..training import shuffled_batches, train

STEPS, BATCH, WIDTH, HELD_OUT = 800, 128, 96, 10_000


@cache
def diamonds() -> tuple[Tensor, Tensor]:
    """Features and log prices, in a fixed random order."""
    rows = list(csv.DictReader(shipped_text("plotnine", "plotnine/data/diamonds.csv").splitlines()))
    names = ("carat", "depth", "table", "x", "y", "z", "price")
    numbers = torch.tensor([[float(row[name]) for name in names] for row in rows])
    numbers[:, -1].log_()
    # The table has a few typing errors that lie dozens of deviations out.
    numbers = ((numbers - numbers.mean(0)) / numbers.std(0)).clamp(-5, 5)
    columns = [numbers[:, :-1]]
    for name in ("cut", "color", "clarity"):
        grades = sorted({row[name] for row in rows})
        columns.append(F.one_hot(torch.tensor([grades.index(row[name]) for row in rows])))
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
    return torch.cat(columns, 1)[order], numbers[order, -1:]


def run(optimizer_class: OptimizerClass, lr: float, seed: int) -> Scores:
    features, prices = diamonds()
    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Linear(features.shape[1], WIDTH),
        nn.ReLU(),
        nn.Linear(WIDTH, WIDTH),
        nn.ReLU(),
        nn.Linear(WIDTH, WIDTH),
        nn.ReLU(),
        nn.Linear(WIDTH, 1),
    )
    optimizer = optimizer_class(model.parameters(), lr=lr)
    batches = shuffled_batches(len(features) - HELD_OUT, BATCH, seed)
    losses = (F.mse_loss(model(features[batch]), prices[batch]) for batch in batches)
    train(model, optimizer, losses.__next__, STEPS, schedule=False, clip=False)
    with torch.no_grad():
        return {
            "RMS error": F.mse_loss(model(features[-HELD_OUT:]), prices[-HELD_OUT:]).sqrt().item()
        }


TASK = Task("Tabular MLP", run, first_lr=3e-3, metric="RMS error", packages=("plotnine",))
