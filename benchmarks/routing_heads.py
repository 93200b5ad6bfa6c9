"""Routes models from outside transformers and timm, and checks them against the autograd graph.

    python benchmarks/routing_heads.py [--example-inputs] [--show] [GLOB ...]

A model has a fault if a head or a router is on Muon. It is also listed if under 90% of the
elements in its hidden matrices are.
"""

import argparse
import importlib
import sys
import warnings
from fnmatch import fnmatch

import torch
from routing_models import CASES
from routing_reference import reference
from torch import nn

from muon_adamw import route

FILES = ("handwritten", "libraries", "unseen")
LEAST_HIDDEN_SHARE = 0.9


class Runner(nn.Module):
    """Turns a case's way of calling its model into a `forward` without arguments."""

    def __init__(self, model, run):
        super().__init__()
        self.model, self.run = model, run

    def forward(self):
        return self.run(self.model)


def build(case):
    torch.manual_seed(0)
    with torch.device(case.device):
        model = case.build().train().requires_grad_()
        return model, reference(model, case.run(model))


def algorithms(model, case, with_example):
    if not with_example:
        return {name: found.algorithm for name, found in route(model).items()}
    with torch.device(case.device):
        routing = route(Runner(model, case.run), example_inputs=())
    return {name.removeprefix("model."): found.algorithm for name, found in routing.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("globs", nargs="*", default=["*"], help="such as 'diffusers/*'")
    parser.add_argument("--example-inputs", action="store_true", help="let routing run the models")
    parser.add_argument("--show", action="store_true", help="list hidden matrices left on AdamW")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    for file in FILES:
        importlib.import_module(f"routing_models.{file}")
    names = [name for name in CASES if any(fnmatch(name, glob) for glob in arguments.globs)]
    heads = missed = low = on_muon = hidden = 0
    least = 1.0
    for name in names:
        model, expected = build(CASES[name])
        found = algorithms(model, CASES[name], arguments.example_inputs)
        sizes = {key: model.get_parameter(key).numel() for key in expected.hidden}
        left = sorted(key for key in sizes if found[key] != "muon")
        wrong = sorted(key for key in expected.heads if found[key] == "muon")
        total = sum(sizes.values())
        taken = total - sum(sizes[key] for key in left)
        share = taken / total if total else 1.0
        notes = [f"FAULT: {key} is on Muon" for key in wrong]
        notes += left if arguments.show or share < LEAST_HIDDEN_SHARE else []
        print(f"{name:52} {len(expected.heads):2} heads {share:7.1%}", *notes, sep="  ", flush=True)
        heads, missed = heads + len(expected.heads), missed + len(wrong)
        on_muon, hidden = on_muon + taken, hidden + total
        low, least = low + (share < LEAST_HIDDEN_SHARE), min(least, share)
    print(
        f"{len(names)} models: {missed} of {heads} heads are on Muon, and "
        f"{on_muon / max(hidden, 1):.2%} of hidden elements. The lowest share is {least:.1%}, and "
        f"{low} are under {LEAST_HIDDEN_SHARE:.0%}."
    )
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
