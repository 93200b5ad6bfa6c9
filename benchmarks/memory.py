"""Memory, step time and loss of every storage on bfloat16 models, beside PyTorch's AdamW.

The 8-bit AdamW of torchao and that of bitsandbytes take part if they are installed.
"""

import argparse
import copy
import gc
import io
import itertools
import statistics
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pkgutil import resolve_name

import torch
from torch import nn
from torch.optim import Optimizer

from muon_adamw import AutoMuonAdamW
from muon_adamw.tools.benchmark import timing
from muon_adamw.tools.comparison.batches import tensors_in
from muon_adamw.tools.comparison.memory import PeakMemory
from muon_adamw.tools.training.loop import Trainer
from muon_adamw.tools.training.model import ByteGPT, next_byte_loss
from muon_adamw.tools.training.text import Text

from .quality.bfloat16 import on_bfloat16_weights
from .simulated_device import SimulatedCuda

Builder = Callable[..., Optimizer]

STORAGES = [
    (None, True),
    ("auto", "auto"),
    ("bfloat16", "remainder"),
    ("bfloat16", "stochastic"),
    ("int8", "stochastic"),
]
OURS: dict[str, Builder] = {
    f"{state or 'float32'}, {masters}": partial(
        AutoMuonAdamW, state_dtype=state, master_weights=masters
    )
    for state, masters in STORAGES
}
PEERS = {"torchao": "torchao.optim:AdamW8bit", "bitsandbytes": "bitsandbytes.optim:AdamW8bit"}
SCRATCH_RATE, FINE_TUNING_RATE = 3e-3, 2e-5


def contenders(only: str) -> dict[str, Builder]:
    found = {"torch.optim.AdamW": partial(torch.optim.AdamW, fused=True), **OURS}
    found |= {name: resolve_name(path) for name, path in PEERS.items() if find_spec(name)}
    return {name: build for name, build in found.items() if only in name}


def large_model(layers: int, vocabulary: int, device: str) -> nn.Module:
    """GPT-2's layers, and an embedding that the head shares."""
    with torch.device(device):
        model = ByteGPT(layers, 768).bfloat16()
        model.tokens = nn.Embedding(vocabulary, 768, dtype=torch.bfloat16)
    model.head.weight = model.tokens.weight
    for p in model.parameters():
        p.grad = torch.randn_like(p).mul_(1e-3)
    return model


def measure_memory(builders: dict[str, Builder], layers: int) -> None:
    model = large_model(layers, 16384, "cpu")
    count = sum(p.numel() for p in model.parameters())
    print(f"Bytes for each of {count:,} parameters, beyond weights and gradients\n")
    print("| Optimizer | State | Peak of a step | Peak of a load |\n|---|---|---|---|")
    for name, build in builders.items():
        build(model.parameters()).step()  # Libraries load and compile.
        state, stepping, file = step_and_save(build(model.parameters()))
        optimizer, loading = build(model.parameters()), fresh_peak()
        with loading.watching():
            optimizer.load_state_dict(torch.load(file, weights_only=False))
        sizes = (size / count for size in (state, stepping, loading.peak or 0))
        del optimizer
        print(f"| {name} | {' | '.join(f'{size:.2f}' for size in sizes)} |", flush=True)


def fresh_peak() -> PeakMemory:
    gc.collect()
    return PeakMemory(torch.device("cpu"))


def step_and_save(optimizer: Optimizer) -> tuple[int, int, io.BytesIO]:
    """The size of the state, the peak of two steps, and a checkpoint."""
    with (memory := fresh_peak()).watching():
        optimizer.step()
        optimizer.step()
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    file.seek(0)
    return sum(map(stored_bytes, tensors_in(optimizer.state))), memory.peak or 0, file


def stored_bytes(tensor: torch.Tensor) -> int:
    """torchao wraps its codes and scales in a tensor that claims to be float32."""
    parts = getattr(tensor, "tensor_attrs", ())
    return sum(getattr(tensor, name).nbytes for name in parts) or tensor.nbytes


def measure_time(builders: dict[str, Builder], layers: int) -> None:
    model = large_model(layers, 16384, "cpu")
    steps = {name: build(model.parameters()).step for name, build in builders.items()}
    for step in steps.values():
        step()
    print("| Optimizer | Step, ms |\n|---|---|")
    for name, seconds in timing.interleaved(steps, 3).items():
        print(f"| {name} | {1e3 * seconds:.0f} |")


def count_device_work(builders: dict[str, Builder], _: int) -> None:
    print("A step of GPT-2 124M on a simulated GPU\n")
    print("| Optimizer | Launches | Bytes moved for a parameter, outside products |\n|---|---|---|")
    for name in (name for name in builders if name in OURS):
        with SimulatedCuda(arithmetic=False) as gpu:
            model = large_model(12, 50257, "cuda")
            optimizer = builders[name](model.parameters(), on_nonfinite="ignore")
            optimizer.step()
            with gpu.counting() as counts:
                optimizer.step()
        moved = counts.bytes_outside_products / sum(p.numel() for p in model.parameters())
        print(f"| {name} | {counts.launches} | {moved:.0f} |", flush=True)


def trained(model: nn.Module, build: Builder, lr: float, steps: int, seed: int) -> float:
    """The test loss after training in place, with AdamW's default betas."""
    text, optimizer = Text(), build(model.parameters(), lr=lr)
    trainer = Trainer(model, optimizer, next_byte_loss, max(steps, 1))
    for batch in itertools.islice(text.batches("train", seed), steps):
        trainer.step(batch)
    return trainer.evaluate(itertools.islice(text.batches("test", 0), 32))


def measure_loss(builders: dict[str, Builder], steps: int, seeds: int) -> None:
    torch.manual_seed(0)
    pretrained = copy.deepcopy(fresh := ByteGPT(2, 64))
    start = trained(pretrained, torch.optim.AdamW, SCRATCH_RATE, steps, seeds)
    print(f"Test loss after {steps} steps. Fine-tuning starts from {start:.4f}.\n")
    print("| Optimizer | From scratch | Fine-tuning |\n|---|---|---|")
    for name, build in builders.items():
        cells, on_halves = [], partial(on_bfloat16_weights, build)
        for model, lr in ((fresh, SCRATCH_RATE), (pretrained, FINE_TUNING_RATE)):
            losses = [trained(copy.deepcopy(model), on_halves, lr, steps, n) for n in range(seeds)]
            spread = f" ± {statistics.stdev(losses):.4f}" if seeds > 1 else ""
            cells.append(f"{statistics.mean(losses):.4f}{spread}")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    sized = {"memory": measure_memory, "time": measure_time, "device": count_device_work}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=[*sized, "loss"])
    parser.add_argument("--only", default="", help="a part of the optimizers' names")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--seeds", type=int, default=2)
    arguments = parser.parse_args()
    print(timing.machine(), end="\n\n")
    if arguments.table == "loss":
        measure_loss(contenders(arguments.only), arguments.steps, arguments.seeds)
    else:
        sized[arguments.table](contenders(arguments.only), arguments.layers)


if __name__ == "__main__":
    main()
