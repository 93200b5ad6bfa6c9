"""A skorch classifier, with skorch's callbacks for the schedule and the checkpoint."""

from pathlib import Path

import torch
from skorch import NeuralNetClassifier
from skorch.callbacks import Checkpoint, LRScheduler
from torch import nn
from toy_task import train_and_resume

import muon_adamw

EPOCHS = 6


def train(folder: Path, resume: bool = False) -> nn.Module:
    torch.manual_seed(0)
    features = torch.randn(128, 20)
    labels = (features[:, 0] * features[:, 1] > 0).long()
    layers = nn.Linear(20, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 2)
    halfway = Checkpoint(lambda net: len(net.history) == EPOCHS // 2, dirname=str(folder))
    net = NeuralNetClassifier(
        nn.Sequential(*layers),
        criterion=nn.CrossEntropyLoss,
        optimizer=muon_adamw.AutoMuonAdamW,  # was torch.optim.AdamW
        optimizer__weight_decay=0.1,
        lr=1e-2,
        batch_size=32,
        train_split=None,
        callbacks=[LRScheduler("CosineAnnealingLR", T_max=EPOCHS), halfway],
    ).initialize()
    if resume:
        net.load_params(checkpoint=halfway)
    return net.partial_fit(features, labels, epochs=EPOCHS - len(net.history)).module_


if __name__ == "__main__":
    train_and_resume(train)
