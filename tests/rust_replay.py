"""Gives the same weights and gradients to the Python optimizer and to the Rust crates."""

import json
import subprocess
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors.torch import save_file

from muon_adamw import MuonAdamW

ROOT = Path(__file__).parents[1]
PROGRAM = ROOT / "target" / "release" / "examples" / "replay"


def build():
    """With `--workspace`, as in `make test`, so that candle is compiled once."""
    command = ["cargo", "build", "--quiet", "--release", "--workspace", "--example", "replay"]
    subprocess.run(command, cwd=ROOT, check=True)


def python_optimizer(parameters, weights, **options):
    """The groups that Rust should route `parameters`, a map of name to (role, parts), into."""
    groups = {}
    for name, (role, parts) in parameters.items():
        group = {"algorithm": "muon" if role == "hidden" else "adamw"}
        if role in ("bias", "gain"):
            group["weight_decay"] = 0.0
        if parts > 1:
            group["muon_split_sizes"] = (len(weights[name]) // parts,) * parts
        groups.setdefault(str(group), group | {"params": []})["params"].append(weights[name])
    return MuonAdamW(list(groups.values()), **options)


@contextmanager
def replay(folder, parameters, weights, gradients, on_nonfinite="skip", **options):
    """Yields a function that runs one command of the program, and returns its seconds."""
    job = {
        "options": options | {"algorithm": "muon"},
        "threads": torch.get_num_threads(),
        "checks_gradients": on_nonfinite != "ignore",
        "parameters": parameters,
    }
    steps = {f"{at}/{name}": g for at, step in enumerate(gradients) for name, g in step.items()}
    files = [folder / "job.json", folder / "tensors.safetensors"]
    files[0].write_text(json.dumps(job))
    save_file(weights | steps, files[1])
    pipe = subprocess.PIPE
    with subprocess.Popen([PROGRAM, *files], stdin=pipe, stdout=pipe, text=True) as process:

        def run(command):
            print(command, file=process.stdin, flush=True)
            return float(process.stdout.readline())

        yield run
