"""The text classifier, trained through LoRA of rank 8 on every linear layer."""

from functools import partial

from peft import LoraConfig, get_peft_model
from torch import nn

from ..task import Task
from .text_classifier import fine_tune


def add_adapters(model: nn.Module) -> nn.Module:
    config = LoraConfig(task_type="SEQ_CLS", r=8, lora_alpha=16, target_modules="all-linear")
    return get_peft_model(model, config)


TASK = Task(
    "MiniLM classifier, LoRA",
    partial(fine_tune, steps=60, adapt=add_adapters),
    first_lr=3e-3,
    seeds=1,
    packages=("transformers", "peft"),
)
