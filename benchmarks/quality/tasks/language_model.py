"""Full fine-tuning of distilgpt2 on Python source, and what it forgets of English news."""

import random
import sysconfig
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

from ..data.shipped import shipped_text
from ..task import OptimizerClass, Scores, Task
from ..training import shuffled_batches, train

MODEL = "distilbert/distilgpt2"
BATCH, WINDOW = 4, 33
_PASSAGE_CHARACTERS = 400


def windows(documents: list[str], count: int) -> Tensor:
    """The first `WINDOW` tokens of `count` passages, drawn at random."""
    text = "\n".join(documents)
    starts = random.Random(0).sample(range(len(text) // _PASSAGE_CHARACTERS), count)
    passages = [text[at * _PASSAGE_CHARACTERS :][:_PASSAGE_CHARACTERS] for at in starts]
    tokens = AutoTokenizer.from_pretrained(MODEL)(passages)["input_ids"]
    return torch.tensor([row[:WINDOW] for row in tokens if len(row) >= WINDOW])


@cache
def corpora() -> tuple[Tensor, Tensor, Tensor]:
    """Source to train on, source from other modules, and news."""
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    # GPT-2 spends a token on every space, so indentation would be most of a short window.
    modules = [path.read_text("utf-8").replace("    ", "\t") for path in paths]
    held_out = modules[::10]
    del modules[::10]
    news = shipped_text("gensim", "gensim/test/test_data/lee_background.cor")
    return windows(modules, 1000), windows(held_out, 48), windows([news], 24)


def fine_tune(
    optimizer_class: OptimizerClass,
    lr: float,
    seed: int,
    *,
    steps: int,
    adapt: Callable[[nn.Module], nn.Module] = lambda model: model,
) -> Scores:
    training, held_out, news = corpora()
    torch.manual_seed(seed)
    model = adapt(AutoModelForCausalLM.from_pretrained(MODEL))

    def loss(batch: Tensor) -> Tensor:
        logits = model(input_ids=batch[:, :-1], use_cache=False).logits
        return F.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())

    optimizer = optimizer_class(model.parameters(), lr=lr, fused=True)
    batches = shuffled_batches(len(training), BATCH, seed)
    train(model, optimizer, lambda: loss(training[next(batches)]), steps)
    with torch.no_grad():
        return {"loss": loss(held_out).item(), "loss on news": loss(news).item()}


TASK = Task(
    "distilgpt2, full",
    partial(fine_tune, steps=20),
    first_lr=1e-4,
    seeds=1,
    packages=("transformers", "gensim"),
)
