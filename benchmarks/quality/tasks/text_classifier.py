"""Full fine-tuning of MiniLM to name the package that a docstring comes from."""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from ..data.docstrings import PACKAGES, docstrings
from ..task import OptimizerClass, Scores, Task
from ..training import classification_scores, shuffled_batches, train

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
BATCH, TOKENS, HELD_OUT = 16, 16, 400


@cache
def examples() -> tuple[Tensor, Tensor]:
    texts, labels = zip(*docstrings(), strict=True)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokens = tokenizer(list(texts), padding=True, truncation=True, max_length=TOKENS)
    return torch.tensor(tokens["input_ids"]), torch.tensor(labels)


def fine_tune(
    optimizer_class: OptimizerClass,
    lr: float,
    seed: int,
    *,
    steps: int,
    adapt: Callable[[nn.Module], nn.Module] = lambda model: model,
) -> Scores:
    tokens, labels = examples()
    torch.manual_seed(seed)
    model = adapt(
        AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=len(PACKAGES))
    )

    def predict(batch: Tensor) -> Tensor:
        return model(input_ids=batch, attention_mask=batch != model.config.pad_token_id).logits

    optimizer = optimizer_class(model.parameters(), lr=lr, fused=True)
    batches = shuffled_batches(len(tokens) - HELD_OUT, BATCH, seed)
    losses = (F.cross_entropy(predict(tokens[batch]), labels[batch]) for batch in batches)
    train(model, optimizer, losses.__next__, steps)
    return classification_scores(predict, tokens[-HELD_OUT:], labels[-HELD_OUT:])


TASK = Task(
    "MiniLM classifier, full",
    partial(fine_tune, steps=50),
    first_lr=3e-4,
    seeds=1,
    packages=("transformers",),
)
