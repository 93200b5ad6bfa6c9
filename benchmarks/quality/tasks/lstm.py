"""An LSTM that predicts the next byte of Python's language reference."""

from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..task import OptimizerClass, Scores, Task
from ..training import shuffled_batches, train

STEPS, BATCH, WINDOW, WIDTH = 400, 16, 33, 128


class ByteLSTM(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, 64)
        self.lstm = nn.LSTM(64, WIDTH, batch_first=True)
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.head(self.lstm(self.embedding(inputs))[0])


def reference_windows() -> Tensor:
    # Topics quote one another, and a repeated paragraph would leak into the held-out part.
    paragraphs = dict.fromkeys(
        part for name in sorted(topics) for part in topics[name].split("\n\n")
    )
    text = bytearray(" ".join(" ".join(paragraphs).split()).encode())
    return torch.frombuffer(text, dtype=torch.uint8).long().unfold(0, WINDOW, WINDOW)


def run(optimizer_class: OptimizerClass, lr: float, seed: int) -> Scores:
    windows = reference_windows()
    training, held_out = windows.tensor_split([len(windows) * 9 // 10])
    torch.manual_seed(seed)
    model = ByteLSTM()

    def loss(batch: Tensor) -> Tensor:
        return F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())

    optimizer = optimizer_class(model.parameters(), lr=lr)
    batches = shuffled_batches(len(training), BATCH, seed)
    train(model, optimizer, lambda: loss(training[next(batches)]), STEPS)
    with torch.no_grad():
        return {"loss": loss(held_out).item()}


TASK = Task("LSTM", run, first_lr=1e-2)
