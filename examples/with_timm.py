"""A narrow timm ResNet, channels last, that learns to tell noisy patterns apart."""

import timm
import torch
from toy_task import STEPS, show

from muon_adamw import MuonAdamW

CLASSES = 10


def train() -> list[float]:
    torch.manual_seed(0)
    model = timm.create_model("resnet10t", num_classes=CLASSES, channels=(16, 16, 32, 32))
    model.to(memory_format=torch.channels_last)
    optimizer = MuonAdamW.from_model(model, adamw_lr=5e-3, lr=1e-2)
    peaks = [group["lr"] for group in optimizer.param_groups]
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, peaks, total_steps=STEPS)

    patterns, labels = torch.randn(CLASSES, 3, 16, 16), torch.arange(CLASSES)
    losses = []
    for _ in range(STEPS):
        images = patterns + 0.3 * torch.randn_like(patterns)
        loss = torch.nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    show(train())
