"""TRL's SFTTrainer, with LoRA. The adapters' factors go to Muon."""

from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, models, pre_tokenizers
from toy_task import BATCH, STEPS, VOCABULARY, WARMUP, dataset, language_model, train_and_resume
from transformers import PreTrainedTokenizerFast
from trl import SFTConfig, SFTTrainer

import muon_adamw


def tokenizer() -> PreTrainedTokenizerFast:
    numbers = Tokenizer(models.WordLevel({str(n): n for n in range(VOCABULARY)}, unk_token="0"))
    numbers.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=numbers, eos_token="0", pad_token="0")


def train(folder: Path, resume: bool = False) -> torch.nn.Module:
    texts = [" ".join(map(str, row["input_ids"].tolist())) for row in dataset()]
    arguments = SFTConfig(
        str(folder),
        learning_rate=2e-2,
        lr_scheduler_type="cosine",
        warmup_steps=WARMUP,
        max_steps=STEPS,
        per_device_train_batch_size=BATCH,
        logging_steps=5,
        save_steps=STEPS // 2,
        bf16=False,
        gradient_checkpointing=False,
        dataloader_pin_memory=False,
        report_to="none",
    )
    trainer = SFTTrainer(
        language_model(),
        arguments,
        train_dataset=Dataset.from_dict({"text": texts}),
        processing_class=tokenizer(),
        peft_config=LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"),
        optimizer_cls_and_kwargs=(muon_adamw.AutoMuonAdamW, {}),  # was None
    )
    trainer.train(str(folder / f"checkpoint-{STEPS // 2}") if resume else None)
    return trainer.model


if __name__ == "__main__":
    train_and_resume(train)
