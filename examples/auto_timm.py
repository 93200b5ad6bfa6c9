"""timm's `create_optimizer_v2`, with layer decay and timm's own schedule, on a small ViT."""

from pathlib import Path

import torch
from timm.models import VisionTransformer, resume_checkpoint
from timm.optim import create_optimizer_v2
from timm.scheduler import CosineLRScheduler
from toy_task import STEPS, WARMUP, show, train_and_resume

import muon_adamw

CLASSES = 10


def train(folder: Path, resume: bool = False) -> torch.nn.Module:
    torch.manual_seed(0)
    model = VisionTransformer(16, 8, num_classes=CLASSES, embed_dim=32, depth=2, num_heads=2)
    images, labels = torch.randn(CLASSES, 3, 16, 16), torch.arange(CLASSES)
    optimizer = create_optimizer_v2(
        model,
        opt=muon_adamw.register_with_timm(),  # was "adamw"
        lr=1e-2,
        weight_decay=0.05,
        layer_decay=0.75,
    )
    scheduler = CosineLRScheduler(optimizer, STEPS, warmup_t=WARMUP, warmup_lr_init=1e-4)

    start = resume_checkpoint(model, str(folder / "halfway.pt"), optimizer) if resume else 0
    losses = []
    for epoch in range(start, STEPS):
        scheduler.step(epoch)
        loss = torch.nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        if epoch + 1 == STEPS // 2:
            states = {"state_dict": model.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save({"epoch": epoch, "version": 2, **states}, folder / "halfway.pt")
    show(losses)
    return model


if __name__ == "__main__":
    train_and_resume(train)
