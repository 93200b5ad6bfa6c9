"""Interleaved timing, and facts about the machine."""

import platform
import statistics
import subprocess
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

_LEAST_SECONDS = 2.0
_MOST_ROUNDS = 200


def _finish(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def _backward_pass(device: torch.device) -> None:
    """Leaves PyTorch's threads as training does: still spinning."""
    weight = torch.ones(256, 256, device=device, requires_grad=True)
    (weight @ weight).relu().sum().backward()
    _finish(device)


def interleaved(
    steps: Mapping[str, Callable[[], object]],
    rounds: int,
    device: torch.device | None = None,
    prepare: Callable[[str], object] = lambda _: None,
) -> dict[str, float]:
    """The median seconds of each step, taken in turns. Quick ones get more rounds.

    `prepare` is given the name of each step before its time starts.
    """
    device = device or torch.device("cpu")
    times: dict[str, list[float]] = {name: [] for name in steps}
    began = time.perf_counter()
    for done in range(_MOST_ROUNDS):
        if done >= rounds and time.perf_counter() - began > _LEAST_SECONDS:
            break
        for name, step in steps.items():
            prepare(name)
            _backward_pass(device)
            start = time.perf_counter()
            step()
            _finish(device)
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(each) for name, each in times.items()}


def product_rate(dtype: torch.dtype) -> float:
    """Operations per second of PyTorch's CPU product in this type."""
    matrix, best = torch.ones(256, 256, dtype=dtype), float("inf")
    for _ in range(4):
        start = time.perf_counter()
        matrix @ matrix
        best = min(best, time.perf_counter() - start)
    return 2 * 256**3 / best


def int16_peak(threads: int) -> tuple[float, float]:
    """Operations per second of bare int16 multiply-adds and of Winograd's form, or zeros."""
    command = ["cargo", "run", "--quiet", "--release", "-p", "muon-adamw", "--example"]
    printed = subprocess.check_output(
        [*command, "instruction_peak", str(threads)], cwd=Path(__file__).parent, text=True
    )
    multiply_add, winograd = map(float, printed.split())
    return multiply_add, winograd


def machine(device: torch.device | None = None) -> str:
    if device is not None and device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, PyTorch {torch.__version__}"
    name = platform.processor()
    if (info := Path("/proc/cpuinfo")).exists():
        pairs = (line.partition(":") for line in info.read_text().splitlines())
        facts = {key.strip(): value.strip() for key, _, value in pairs}
        name = f"{facts.get('model name', name)} (family {facts.get('cpu family', 'unknown')})"
    return f"{name}, {torch.get_num_threads()} threads, PyTorch {torch.__version__}"
