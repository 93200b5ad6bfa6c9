"""Runs that were saved in formats 2 and later. With a release, this file writes its fixtures."""

from itertools import product
from pathlib import Path

import torch
from torch import nn

from muon_adamw import AutoMuonAdamW, MuonAdamW, _core

RUNS = list(product(["from_model", "auto"], ["float32", "bfloat16"]))
SAVED_AT, END = 3, 6
OPTIONS = {"lr": 1e-3, "ns_dtype": torch.float64}


def folder(version):
    return Path(__file__).parent / "fixtures" / f"format-{version}"


def noise(shape, seed):
    """Multiples of 1/128, which every type and every CPU represents alike."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(-128, 128, shape, generator=generator) / 128


def build(kind, dtype, **options):
    model = nn.Sequential(nn.Embedding(64, 64), nn.Linear(64, 64), nn.Linear(64, 2))
    for at, p in enumerate(model.parameters()):
        p.data = noise(p.shape, at).to(getattr(torch, dtype))
    if kind == "auto":
        return model, AutoMuonAdamW(model.parameters(), model=model, **OPTIONS | options)
    return model, MuonAdamW.from_model(model, **OPTIONS | options)


def train(model, optimizer, steps):
    for step in steps:
        for at, p in enumerate(model.parameters()):
            p.grad = noise(p.shape, 100 * (step + 1) + at).to(p.dtype)
        optimizer.step()


def precise_weights(model, optimizer):
    return [optimizer.state[p].get("master_weight", p.detach()) for p in model.parameters()]


def write(kind, dtype, out):
    import copy

    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    model, optimizer = build(kind, dtype)
    train(model, optimizer, range(SAVED_AT))
    run = copy.deepcopy({"model": model.state_dict(), "optimizer": optimizer.state_dict()})
    if (kind, dtype) == ("auto", "bfloat16"):
        saved = {"optimizer": get_optimizer_state_dict(model, optimizer)}
        dcp.save(saved, checkpoint_id=out.relative_to(Path.cwd()) / "auto-bfloat16")
    train(model, optimizer, range(SAVED_AT, END))
    torch.save(run | {"end": precise_weights(model, optimizer)}, out / f"{kind}-{dtype}.pt")


if __name__ == "__main__":
    (out := folder(_core.FORMAT_VERSION)).mkdir()
    for each in RUNS:
        write(*each, out)
