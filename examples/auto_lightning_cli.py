"""Lightning's CLI. The line that changes is in auto_lightning_cli.yaml."""

from pathlib import Path

import lightning
import torch
from lightning.pytorch.cli import LightningCLI
from toy_task import BATCH, dataset, language_model, train_and_resume


class Counter(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = language_model()

    def train_dataloader(self) -> torch.utils.data.DataLoader[dict[str, torch.Tensor]]:
        return torch.utils.data.DataLoader(dataset()[: 5 * BATCH], batch_size=BATCH)

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        loss = self.model(**batch).loss
        self.log("loss", loss, prog_bar=True)
        return loss


def train(folder: Path, resume: bool = False) -> torch.nn.Module:
    config = Path(__file__).with_suffix(".yaml")
    arguments = ["fit", f"--config={config}", f"--trainer.default_root_dir={folder}"]
    if resume:
        arguments.append(f"--ckpt_path={folder / 'checkpoints' / 'epoch=1.ckpt'}")
    return LightningCLI(Counter, args=arguments, save_config_kwargs={"overwrite": True}).model


if __name__ == "__main__":
    train_and_resume(train)
