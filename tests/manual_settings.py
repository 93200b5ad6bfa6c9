"""What the examples on each page of the manual take for granted: a model, data and so on."""

import torch
import transformers
from torch import nn
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, TensorDataset

import muon_adamw


def every_page():
    """The package's names, and a small classifier with its data and optimizer."""
    model = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 64), nn.Linear(64, 10))
    loader = DataLoader(TensorDataset(torch.randn(16, 32), torch.randint(10, (16,))), batch_size=8)
    return {
        **{name: getattr(muon_adamw, name) for name in muon_adamw.__all__},
        **{"torch": torch, "nn": nn, "F": nn.functional, "muon_adamw": muon_adamw},
        **{"model": model, "loader": loader, "batch": next(iter(loader))},
        "optimizer": muon_adamw.MuonAdamW.from_model(model),
    }


def distributed(fixture):
    fixture("lone_rank")
    functions = (fully_shard, get_state_dict, set_state_dict)
    model = fixture("example")("toy_task").language_model().model
    return {"model": model, "dcp": dcp, "folder": "saved"} | {f.__name__: f for f in functions}


def migration(fixture):
    layer = nn.Linear(8, 8)
    old_muon, old_adamw = torch.optim.Muon([layer.weight]), torch.optim.AdamW([layer.bias])
    layer(torch.randn(4, 8)).square().sum().backward()
    old_muon.step()
    old_adamw.step()
    groups = {"hidden": [layer.weight], "rest": [layer.bias]}
    return {**groups, "old_muon": old_muon, "old_adamw": old_adamw}


def qk_clip(fixture):
    toy = fixture("example")("toy_task")
    return {"model": toy.language_model(), "loader": [next(iter(toy.batches()))]}


class Routed(nn.Module):
    """Has each of the parts that the page's overrides name."""

    def __init__(self):
        super().__init__()
        self.tokens, self.lookup = nn.Embedding(4, 768), nn.Embedding(4, 768)
        self.adapter = nn.Linear(32, 768)
        self.block = nn.ModuleDict({"qkv": nn.Linear(768, 3 * 768), "router": nn.Linear(768, 4)})

    def forward(self, x):
        hidden = self.block.qkv(self.adapter(x))[:, :768] + self.tokens.weight[0]
        return self.block.router(hidden + self.lookup.weight[0])


def routing(fixture):
    classes = {name: type(name, (nn.Module,), {}) for name in ("MyAttention", "MyMoE")}
    return {"model": Routed(), **classes}


def trainers(fixture):
    toy = fixture("example")("toy_task")
    arguments = transformers.TrainingArguments("trained", max_steps=1, use_cpu=True)
    task = {"model": toy.language_model(), "arguments": arguments, "dataset": toy.dataset()}
    return {"Trainer": transformers.Trainer, **task}


def compare(fixture):
    splits = dict.fromkeys(("train", "validation", "test"), every_page()["loader"].dataset)

    def briefly(*functions, **options):
        grid = muon_adamw.Grid([0.01], [0.1])
        brief = {"steps": 2, "seeds": 2, "adamw_grid": grid, "muon_grid": grid}
        return real(*functions, **options | brief)

    real = muon_adamw.compare
    fixture("monkeypatch").setattr(muon_adamw, "compare", briefly)
    make_model = fixture("example")("compare_task").make_model
    return {"compare": briefly, "datasets": splits, "MyModel": make_model}


BY_PAGE = {
    f"{setting.__name__.replace('_', '-')}.md": setting
    for setting in (distributed, migration, qk_clip, routing, trainers, compare)
}
