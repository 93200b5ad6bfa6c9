"""A plain loop with float16 autocast, a gradient scaler, clipping and a schedule."""

import torch
from toy_task import STEPS, WARMUP, batches, language_model, show
from transformers import get_cosine_schedule_with_warmup

from muon_adamw import MuonAdamW


def train() -> list[float]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = language_model().to(device)
    optimizer = MuonAdamW.from_model(model, lr=1e-2)
    scheduler = get_cosine_schedule_with_warmup(optimizer, WARMUP, STEPS)
    scaler = torch.amp.GradScaler(device, init_scale=1024)

    losses = []
    for batch in batches():
        with torch.autocast(device, torch.float16):
            loss = model(**{key: value.to(device) for key, value in batch.items()}).loss
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    print(optimizer.report())
    return losses


if __name__ == "__main__":
    show(train())
