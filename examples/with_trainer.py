"""transformers' Trainer, given either the optimizer or a factory for it."""

import tempfile
from typing import Any

import torch
from toy_task import BATCH, STEPS, WARMUP, dataset, language_model, show
from transformers import Trainer, TrainingArguments

from muon_adamw import MuonAdamW


class MuonAdamWFactory:
    """From transformers 5.2, Trainer calls this with the final model, as after `model_init`."""

    def __call__(self, model: torch.nn.Module, **options: Any) -> MuonAdamW:
        return MuonAdamW.from_model(model, **options)


def build_trainer(folder: str, use_factory: bool) -> Trainer:
    # Trainer's own learning_rate and weight_decay do not reach an optimizer that you bring.
    options = {"lr": 1e-2, "weight_decay": 0.1}
    arguments = TrainingArguments(
        folder,
        max_steps=STEPS,
        per_device_train_batch_size=BATCH,
        lr_scheduler_type="cosine",
        warmup_steps=WARMUP,
        logging_steps=1,
        save_steps=STEPS // 2,
        dataloader_pin_memory=False,
    )
    model = language_model()
    if use_factory:
        factory = (MuonAdamWFactory, options)
        return Trainer(model, arguments, train_dataset=dataset(), optimizer_cls_and_kwargs=factory)
    optimizer = MuonAdamW.from_model(model, **options)
    return Trainer(model, arguments, train_dataset=dataset(), optimizers=(optimizer, None))


def train(use_factory: bool = False) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        trainer = build_trainer(folder, use_factory)
        trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


if __name__ == "__main__":
    show(train())
    show(train(use_factory=True))
