"""Interleaved timing, and facts about the machine."""

import platform
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

from ..training.devices import clock

_LEAST_SECONDS = 2.0
_MOST_ROUNDS = 200


def _backward_pass(device: torch.device) -> None:
    """Leaves PyTorch's threads as training does: still spinning."""
    weight = torch.ones(256, 256, device=device, requires_grad=True)
    (weight @ weight).relu().sum().backward()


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
            start = clock(device)
            step()
            times[name].append(clock(device) - start)
    return {name: statistics.median(each) for name, each in times.items()}


def product_rate(dtype: torch.dtype, device: torch.device | None = None) -> float:
    """Operations per second of PyTorch's matrix product in this type."""
    device = device or torch.device("cpu")
    side = 256 if device.type == "cpu" else 2048
    matrix, best = torch.ones(side, side, dtype=dtype, device=device), float("inf")
    for _ in range(4):
        start = clock(device)
        matrix @ matrix
        best = min(best, clock(device) - start)
    return 2 * side**3 / best


def machine(device: torch.device | None = None) -> str:
    if device is not None and device.type != "cpu":
        name_of = getattr(torch.get_device_module(device), "get_device_name", str)
        return f"{name_of(device)}, PyTorch {torch.__version__}"
    name = platform.processor() or platform.machine()
    if (info := Path("/proc/cpuinfo")).exists():
        pairs = (line.partition(":") for line in info.read_text().splitlines())
        facts = {key.strip(): value.strip() for key, _, value in pairs}
        name = f"{facts.get('model name', name)} (family {facts.get('cpu family', 'unknown')})"
    return f"{name}, {torch.get_num_threads()} threads, PyTorch {torch.__version__}"
