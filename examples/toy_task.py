"""A model and data so small that each example runs in seconds, with nothing to download."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

STEPS = 20
WARMUP = 4
BATCH = 4
VOCABULARY = 32


def language_model() -> LlamaForCausalLM:
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        initializer_range=0.1,
    )
    return LlamaForCausalLM(config)


def dataset() -> list[dict[str, torch.Tensor]]:
    """Runs of consecutive tokens: the model has to learn to count."""
    runs = (torch.arange(STEPS * BATCH)[:, None] * 7 + torch.arange(16)) % VOCABULARY
    return [{"input_ids": run, "labels": run} for run in runs]


def batches() -> torch.utils.data.DataLoader[dict[str, torch.Tensor]]:
    return torch.utils.data.DataLoader(dataset(), batch_size=BATCH)


def show(losses: list[float]) -> None:
    print(f"loss {losses[0]:.3f} -> {losses[-1]:.3f} in {len(losses)} steps")


def train_and_resume(train: Callable[..., object]) -> None:
    """Runs an example that saves halfway, and then runs its second half again from there."""
    with tempfile.TemporaryDirectory() as folder:
        train(Path(folder))
        train(Path(folder), resume=True)
