"""Runs that release 0.1.0 saved half way, with the weights that they ended on.

`python tests/format_1_runs.py`, at commit 3dc0721, wrote `fixtures/runs`. Never rewrite those.
"""

import os
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from timm.scheduler import CosineLRScheduler
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict
from torch.optim import lr_scheduler
from transformers.optimization import get_linear_schedule_with_warmup

from muon_adamw import MuonAdamW

needs_the_folders_pytorch = pytest.mark.skipif(
    torch.__version__ < "2.16", reason="PyTorch cannot read the folders of a later release"
)
FOLDER = Path(__file__).parent / "fixtures" / "runs"
SAVED_AT, END = 3, 7


def language_model():
    """Its routing has not changed."""
    layers = nn.Embedding(7, 4), nn.GRU(4, 4), nn.Linear(4, 4), nn.Linear(4, 7)
    layers[3].weight = layers[0].weight
    return nn.Sequential(*layers)


def actor_critic():
    """The actor was on Muon. The number of groups is the same."""
    body = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 8))
    return nn.ModuleDict({"body": body, "actor": nn.Linear(8, 2), "critic": nn.Linear(8, 1)})


def segmenter():
    """The last convolution was on Muon, in a group of its own."""
    return nn.Sequential(nn.Conv2d(3, 8, 1), nn.Conv2d(8, 8, 2), nn.Conv2d(8, 5, 1))


def rates(optimizer):
    return [group["lr"] for group in optimizer.param_groups]


MODELS = {build.__name__: build for build in (language_model, actor_critic, segmenter)}
SCHEDULES = {
    "trainer": lambda o: get_linear_schedule_with_warmup(o, 2, 10),
    "one_cycle": lambda o: lr_scheduler.OneCycleLR(o, rates(o), total_steps=10),
    "cyclic": lambda o: lr_scheduler.CyclicLR(o, rates(o), [3 * lr for lr in rates(o)], 4),
    "sequential": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o, 0.1, total_iters=4), lr_scheduler.CosineAnnealingLR(o, 6)], [4]
    ),
    "timm": lambda o: CosineLRScheduler(o, 10, warmup_t=5),
}
LAYOUTS = {"nested": None, "flattened": StateDictOptions(flatten_optimizer_state_dict=True)}


def build(model_name, schedule, **options):
    torch.manual_seed(0)
    model = MODELS[model_name]()
    optimizer = MuonAdamW.from_model(model, lr=0.02, adamw_lr=0.003, **options)
    return model, optimizer, SCHEDULES[schedule](optimizer)


def train(model, optimizer, scheduler, steps):
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for p in model.parameters():
            p.grad = torch.randn(p.shape, generator=generator)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step(*[step + 1] * isinstance(scheduler, CosineLRScheduler))


def save_all():
    FOLDER.mkdir()
    os.chdir(FOLDER)
    for name in MODELS:
        runs = {}
        for schedule in SCHEDULES:
            parts = build(name, schedule, lr_scale="spectral", ns_dtype=torch.float32)
            train(*parts, range(SAVED_AT))
            keys = "model", "optimizer", "scheduler"
            torch.save({k: p.state_dict() for k, p in zip(keys, parts, strict=True)}, "part.pt")
            runs[schedule] = torch.load("part.pt")
            for layout, options in LAYOUTS.items() if schedule == "trainer" else ():
                weights, state = get_state_dict(*parts[:2], options=options)
                dcp.save({"model": weights, "optimizer": state}, checkpoint_id=f"{name}-{layout}")
            train(*parts, range(SAVED_AT, END))
            runs[schedule]["end"] = parts[0].state_dict()
        torch.save(runs, f"{name}.pt")
    os.remove("part.pt")


if __name__ == "__main__":
    save_all()
