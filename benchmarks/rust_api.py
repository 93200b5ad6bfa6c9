"""Times the slice API and candle against the Python step, and our AdamW against PyTorch's.

    python -m benchmarks.rust_api [--threads N] [--rounds N]

Contenders take turns on the same float32 inputs, and each gets the median of its steps. The first
run compiles candle.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from tests import rust_replay

WIDTH, LAYERS, VOCABULARY = 768, 2, 8192
PAUSE = 0.02  # Lets the last contender's threads stop spinning.

Model = dict[str, tuple[str, int, tuple[int, ...]]]
"""Each parameter's role, number of fused matrices and shape."""


def transformer() -> Model:
    model: Model = {"embed": ("embedding", 1, (VOCABULARY, WIDTH))}
    sides = {"qkv": (3, 1), "out": (1, 1), "up": (4, 1), "down": (1, 4)}
    for layer in range(LAYERS):
        for name, (rows, columns) in sides.items():
            shape = (rows * WIDTH, columns * WIDTH)
            model[f"{layer}.{name}.weight"] = ("hidden", 3 if name == "qkv" else 1, shape)
            model[f"{layer}.{name}.bias"] = ("bias", 1, shape[:1])
    return model


def timed(optimizer: torch.optim.Optimizer) -> float:
    start = time.perf_counter()
    optimizer.step()
    return time.perf_counter() - start


def contest(title: str, model: Model, rounds: int, on_nonfinite: str, against_fused: bool) -> None:
    parameters = {name: (role, parts) for name, (role, parts, _) in model.items()}
    weights, gradients = (
        {name: 0.02 * torch.randn(shape) for name, (_, _, shape) in model.items()} for _ in range(2)
    )
    with (
        tempfile.TemporaryDirectory() as folder,
        rust_replay.replay(Path(folder), parameters, weights, [gradients], on_nonfinite) as run,
    ):
        for name, weight in weights.items():
            weight.grad = gradients[name]
        contenders: dict[str, Callable[[], float]] = {}
        if against_fused:
            fused = torch.optim.AdamW(weights.values(), 3e-4, (0.9, 0.95), 1e-8, 0.1, fused=True)
            contenders["torch.optim.AdamW, fused"] = partial(timed, fused)
        ours = rust_replay.python_optimizer(parameters, weights, on_nonfinite=on_nonfinite)
        contenders["Python"] = partial(timed, ours)
        contenders |= {engine: partial(run, f"{engine} step 0") for engine in ("slices", "candle")}

        seconds: dict[str, list[float]] = {name: [] for name in contenders}
        for _ in range(1 + rounds):
            for name, step in contenders.items():
                time.sleep(PAUSE)
                seconds[name].append(step())
    medians = {name: statistics.median(times[1:]) for name, times in seconds.items()}
    print(f"\n{title}, {sum(weight.numel() for weight in weights.values()):,} values")
    for name, median in medians.items():
        print(f"  {name:26}{1e3 * median:9.1f} ms{median / next(iter(medians.values())):7.2f}×")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    rust_replay.build()
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)
    print(f"{arguments.threads} threads, PyTorch {torch.__version__}")

    table: Model = {"embed": ("embedding", 1, (50257, WIDTH))}
    contest("A whole step", transformer(), arguments.rounds, "skip", against_fused=False)
    contest("AdamW alone, unchecked", table, arguments.rounds, "ignore", against_fused=True)
    contest("AdamW alone, checked for NaN", table, arguments.rounds, "skip", against_fused=True)


if __name__ == "__main__":
    main()
