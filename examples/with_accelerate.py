"""Accelerate, with clipping and a schedule."""

from accelerate import Accelerator
from toy_task import STEPS, WARMUP, batches, language_model, show
from transformers import get_cosine_schedule_with_warmup

from muon_adamw import MuonAdamW


def train() -> list[float]:
    accelerator = Accelerator()
    model = language_model()
    optimizer = MuonAdamW.from_model(model, lr=1e-2)
    scheduler = get_cosine_schedule_with_warmup(optimizer, WARMUP, STEPS)
    model, prepared, loader, scheduler = accelerator.prepare(model, optimizer, batches(), scheduler)

    losses = []
    for batch in loader:
        loss = model(**batch).loss
        accelerator.backward(loss)
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        prepared.step()
        scheduler.step()
        prepared.zero_grad()
        losses.append(loss.item())
    accelerator.print(optimizer.report())  # The wrapper forwards only PyTorch's own methods.
    return losses


if __name__ == "__main__":
    show(train())
