"""Lightning, in mixed precision and with gradient clipping."""

from typing import Any

import lightning
import torch
from toy_task import STEPS, WARMUP, batches, language_model, show
from transformers import get_cosine_schedule_with_warmup

from muon_adamw import MuonAdamW


class Counter(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = language_model()
        self.losses: list[float] = []

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        loss = self.model(**batch).loss
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self) -> Any:
        optimizer = MuonAdamW.from_model(self, lr=1e-2)
        scheduler = get_cosine_schedule_with_warmup(optimizer, WARMUP, STEPS)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def train() -> list[float]:
    module = Counter()
    trainer = lightning.Trainer(
        max_steps=STEPS,
        devices=1,
        precision="bf16-mixed",
        gradient_clip_val=1.0,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(module, batches())
    return module.losses


if __name__ == "__main__":
    show(train())
