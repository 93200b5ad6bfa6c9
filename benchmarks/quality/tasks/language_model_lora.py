"""The language model's fine-tuning, through LoRA of rank 8 on every linear layer."""

from functools import partial

from peft import LoraConfig, get_peft_model
from torch import nn

from ..task import Task
from .language_model import fine_tune


def add_adapters(model: nn.Module) -> nn.Module:
    config = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", fan_in_fan_out=True)
    return get_peft_model(model, config)


TASK = Task(
    "distilgpt2, LoRA",
    partial(fine_tune, steps=30, adapt=add_adapters),
    first_lr=5e-3,
    seeds=1,
    packages=("transformers", "peft", "gensim"),
)
