"""ZeroRedundancyOptimizer under DDP: each rank keeps the state of a part of the parameters.

torchrun --nproc-per-node 2 examples/auto_zero.py FOLDER [--resume]
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from toy_task import STEPS, batches, language_model, show

import muon_adamw


def train(folder: Path, resume: bool = False) -> torch.nn.Module:
    model = DistributedDataParallel(language_model())
    optimizer = ZeroRedundancyOptimizer(
        model.parameters(),
        optimizer_class=muon_adamw.AutoMuonAdamW,  # was torch.optim.AdamW
        lr=1e-2,
        weight_decay=0.1,
    )
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)

    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    if resume:
        for name, state in torch.load(folder / "halfway.pt").items():
            parts[name].load_state_dict(state)
    rank, losses = dist.get_rank(), []
    for batch in list(batches())[scheduler.last_epoch :]:
        share = batch["input_ids"][rank :: dist.get_world_size()]
        loss = model(share, labels=share).loss
        loss.backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        if scheduler.last_epoch == STEPS // 2:
            optimizer.consolidate_state_dict()
            if rank == 0:
                states = {name: part.state_dict() for name, part in parts.items()}
                folder.mkdir(exist_ok=True)
                torch.save(states, folder / "halfway.pt")
    show(losses)
    return model


if __name__ == "__main__":
    dist.init_process_group("gloo")
    train(Path(sys.argv[1]), resume="--resume" in sys.argv)
    dist.destroy_process_group()
