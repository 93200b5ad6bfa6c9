"""A small T5, from scratch, that restores the vowels of English words: "mnstr" to "minister"."""

import random
import re
from functools import cache

import torch
from torch import Tensor
from transformers import T5Config, T5ForConditionalGeneration

from ..data.shipped import shipped_text
from ..task import OptimizerClass, Scores, Task
from ..training import shuffled_batches, train

STEPS, BATCH, LENGTH, HELD_OUT = 200, 16, 12, 1000
_PADDING, _END, _IGNORED = 0, 1, -100


def encode(words: list[str], padding: int) -> Tensor:
    rows = [[*word.encode(), _END] for word in words]
    return torch.tensor([row + [padding] * (LENGTH - len(row)) for row in rows])


@cache
def word_pairs() -> tuple[Tensor, Tensor]:
    """The distinct words of a news corpus without and with vowels, in a fixed random order."""
    news = shipped_text("gensim", "gensim/test/test_data/lee_background.cor")
    words = sorted({word for word in re.findall("[a-z]{3,}", news.lower()) if len(word) < LENGTH})
    random.Random(0).shuffle(words)
    consonants = [re.sub("[aeiou]", "", word) for word in words]
    return encode(consonants, _PADDING), encode(words, _IGNORED)


def run(optimizer_class: OptimizerClass, lr: float, seed: int) -> Scores:
    sources, targets = word_pairs()
    torch.manual_seed(seed)
    config = T5Config(
        vocab_size=128,
        d_model=64,
        d_kv=16,
        d_ff=128,
        num_layers=2,
        num_heads=4,
        decoder_start_token_id=_PADDING,
        use_cache=False,
    )
    model = T5ForConditionalGeneration(config)

    def loss(rows: Tensor | slice) -> Tensor:
        inputs = sources[rows]
        return model(input_ids=inputs, attention_mask=inputs != _PADDING, labels=targets[rows]).loss

    optimizer = optimizer_class(model.parameters(), lr=lr)
    batches = shuffled_batches(len(sources) - HELD_OUT, BATCH, seed)
    train(model, optimizer, lambda: loss(next(batches)), STEPS)
    with torch.no_grad():
        return {"loss": loss(slice(-HELD_OUT, None)).item()}


TASK = Task("Encoder-decoder", run, first_lr=3e-3, packages=("transformers", "gensim"))
