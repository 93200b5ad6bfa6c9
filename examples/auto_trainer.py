"""transformers' Trainer. The learning rate, betas, epsilon and decay stay in its arguments."""

from pathlib import Path

import torch
from toy_task import BATCH, STEPS, WARMUP, dataset, language_model, train_and_resume
from transformers import Trainer, TrainingArguments

import muon_adamw


def train(folder: Path, resume: bool = False) -> torch.nn.Module:
    arguments = TrainingArguments(
        str(folder),
        learning_rate=1e-2,
        adam_beta2=0.95,
        adam_epsilon=1e-7,
        weight_decay=0.1,
        lr_scheduler_type="cosine",
        warmup_steps=WARMUP,
        max_steps=STEPS,
        per_device_train_batch_size=BATCH,
        logging_steps=5,
        save_steps=STEPS // 2,
        dataloader_pin_memory=False,
        report_to="none",
    )
    trainer = Trainer(
        language_model(),
        arguments,
        train_dataset=dataset(),
        optimizer_cls_and_kwargs=(muon_adamw.AutoMuonAdamW, {}),  # was None
    )
    trainer.train(str(folder / f"checkpoint-{STEPS // 2}") if resume else None)
    return trainer.model


if __name__ == "__main__":
    train_and_resume(train)
