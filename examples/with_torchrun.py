"""Trains a small transformer on several processes, and resumes on any number of them.

torchrun --nproc-per-node 2 examples/with_torchrun.py --checkpoint run
torchrun --nproc-per-node 3 examples/with_torchrun.py --checkpoint run --ddp --steps 60

The task is to reverse sequences of digits. It uses a GPU for each process if there are any.
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from muon_adamw import MuonAdamW

DIGITS, LENGTH, WIDTH, BATCH = 10, 8, 64, 32


class Reverser(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.digits, self.places = nn.Embedding(DIGITS, WIDTH), nn.Embedding(LENGTH, WIDTH)
        layers = (
            nn.TransformerEncoderLayer(WIDTH, 4, 128, 0.0, batch_first=True) for _ in range(2)
        )
        self.layers = nn.Sequential(*layers)
        self.head = nn.Linear(WIDTH, DIGITS)

    def forward(self, digits: Tensor) -> Tensor:
        logits = self.head(self.layers(self.digits(digits) + self.places.weight))
        return nn.functional.cross_entropy(logits.mT, digits.flip(1))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument(
        "--ddp", action="store_true", help="replicate the model instead of sharding it"
    )
    parser.add_argument("--checkpoint", type=Path, help="a folder to resume from and to save to")
    arguments = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", dist.get_node_local_rank()))
    dist.init_process_group(dist.get_default_backend_for_device(device))
    mesh = dist.init_device_mesh(device.type, (dist.get_world_size(),))

    torch.manual_seed(0)
    model: nn.Module = Reverser().to(device)
    if arguments.ddp:
        model = DistributedDataParallel(model)
    else:
        for module in (*model.layers, model):
            fully_shard(module, mesh=mesh)
    optimizer = MuonAdamW.from_model(model, lr=1e-2, track_updates=True)  # After wrapping.

    def checkpoint() -> dict:
        weights, state = get_state_dict(model, optimizer)
        return {"model_state_dict": weights, "optim_state_dict": state}

    if arguments.checkpoint and (arguments.checkpoint / ".metadata").exists():
        dcp.load(loaded := checkpoint(), checkpoint_id=arguments.checkpoint)
        set_state_dict(model, optimizer, **loaded)

    for step in range(optimizer.report().groups[0].steps + 1, arguments.steps + 1):
        torch.manual_seed(step * dist.get_world_size() + dist.get_rank())
        loss = model(torch.randint(DIGITS, (BATCH, LENGTH), device=device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0 and (step == 1 or step % 10 == 0):
            print(f"step {step}: loss {loss.item():.3f}")

    if arguments.checkpoint:
        dcp.save(checkpoint(), checkpoint_id=arguments.checkpoint)
    if dist.get_rank() == 0:
        print(optimizer.report())
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
