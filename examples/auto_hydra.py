"""Hydra's `instantiate`. The line that changes is in auto_hydra.yaml."""

from pathlib import Path

import hydra
import torch
from toy_task import STEPS, batches, language_model, show, train_and_resume


def train(folder: Path, resume: bool = False) -> torch.nn.Module:
    with hydra.initialize_config_dir(str(Path(__file__).resolve().parent), version_base=None):
        config = hydra.compose(Path(__file__).stem)
    model = language_model()
    # Hydra's own list type would keep AdamW's checkpoint from loading with weights_only=True.
    optimizer = hydra.utils.instantiate(config.optimizer, model.parameters(), _convert_="all")
    scheduler = hydra.utils.instantiate(config.scheduler, optimizer)

    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    if resume:
        for name, state in torch.load(folder / "halfway.pt").items():
            parts[name].load_state_dict(state)
    losses = []
    for batch in list(batches())[scheduler.last_epoch :]:
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        if scheduler.last_epoch == STEPS // 2:
            torch.save({name: p.state_dict() for name, p in parts.items()}, folder / "halfway.pt")
    show(losses)
    return model


if __name__ == "__main__":
    train_and_resume(train)
