"""Times `step()` against the peers: python -m benchmarks.step [--device cuda]."""

import argparse
import json
import statistics
import subprocess
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from muon_adamw.tools.benchmark import timing, workloads
from muon_adamw.tools.benchmark.accuracy import exact_first_update, first_step_error
from muon_adamw.tools.benchmark.contenders import Builder, Contender
from muon_adamw.tools.benchmark.workloads import Workload

from . import contenders, rational

# A peer is left out if its type's products alone would take this long, and thrice float32's.
HOPELESS_SECONDS = 5.0


@dataclass
class Entry:
    seconds: float
    error: float
    scratch_bytes: int | None
    launches: int | None


@dataclass
class Result:
    entries: dict[str, Entry]
    fastest_peer: str
    ratio: float
    share_of_peak: float | None
    rational_ratios: dict[str, dict[str, float]]
    """Each rational method's speed over that of others. It is another update, so it stays apart."""


def int16_peak(threads: int) -> tuple[float, float]:
    """Operations per second of bare int16 multiply-adds and of Winograd's form, or zeros."""
    command = ["cargo", "run", "--quiet", "--release", "-p", "muon-adamw", "--example"]
    printed = subprocess.check_output(
        [*command, "instruction_peak", str(threads)], cwd=Path(__file__).parent, text=True
    )
    multiply_add, winograd = map(float, printed.split())
    return multiply_add, winograd


def footprint(contender: Contender, device: torch.device) -> tuple[int | None, int | None]:
    """Peak scratch bytes and kernel launches of one step, where they can be known."""
    if device.type != "cuda":
        return (
            contender.optimizer._pipeline.backends.native.cpu.scratch_bytes
            if contender.optimizer
            else None,
            None,
        )
    torch.cuda.reset_peak_memory_stats(device)
    resting = torch.cuda.memory_allocated(device)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        contender.step()
        torch.cuda.synchronize(device)
    launches = sum(
        event.device_type == torch.autograd.DeviceType.CUDA for event in profile.events()
    )
    return torch.cuda.max_memory_allocated(device) - resting, launches


def hopeful_peers(workload: Workload, device: torch.device) -> dict[str, Builder]:
    peers = contenders.peers(device)
    if device.type != "cpu":
        return {name: build for name, (_, build) in peers.items()}
    counts = workloads.matrix_counts(workload).items()
    fewest_operations = sum(
        count * m * m * min(8 * n + 28 * m, 20 * n + 10 * m) for (m, n), count in counts
    )
    seconds = {dtype: fewest_operations / timing.product_rate(dtype) for dtype, _ in peers.values()}
    limit = max(HOPELESS_SECONDS, 3 * seconds[torch.float32])
    return {name: build for name, (dtype, build) in peers.items() if seconds[dtype] <= limit}


def run(
    workload: Workload, device: torch.device, rounds: int, peak: float, methods: list[str]
) -> Result:
    grads = workloads.gradients(workload, device)
    peers = hopeful_peers(workload, device)
    builders = contenders.back_ends(device) | peers
    built = {name: build(workload, grads) for name, build in builders.items()}
    first = grads[0].view(workload[0].view)[0]
    exact = {0: exact_first_update(first)}
    errors = {name: first_step_error(contender, exact) for name, contender in built.items()}
    for method in methods:
        exact = {0: rational.exact_first_update(method, first)}
        for name, build in rational.builders(method).items():
            built[name] = build(workload, grads)
            errors[name] = first_step_error(built[name], exact)
    seconds = timing.interleaved({name: each.step for name, each in built.items()}, rounds, device)
    entries = {
        n: Entry(seconds[n], errors[n], *footprint(each, device)) for n, each in built.items()
    }
    fastest = min(peers, key=seconds.__getitem__)
    counts = workloads.matrix_counts(workload).items()
    operations = sum(count * m * m * (3 * n + 17 * m) for (m, n), count in counts)
    share = operations / seconds["ours"] / peak if peak else None
    ratios = {}
    for method in methods:
        own, formula = rational.builders(method)
        others = {"the fastest peer": fastest, "our default": "ours", "PyTorch's formula": formula}
        ratios[method] = {label: seconds[name] / seconds[own] for label, name in others.items()}
    return Result(entries, fastest, seconds[fastest] / seconds["ours"], share, ratios)


def print_rational(method: str, results: list[Result]) -> None:
    """The geometric means."""
    ratios = [result.rational_ratios[method] for result in results]
    means = {key: statistics.geometric_mean(each[key] for each in ratios) for key in ratios[0]}
    print(f"    {method}:", ", ".join(f"{mean:.2f}x {key}" for key, mean in means.items()))


def print_result(name: str, result: Result) -> None:
    share = f", {result.share_of_peak:.0%} of the int16 peak" if result.share_of_peak else ""
    print(f"{name}: {result.ratio:.2f}x {result.fastest_peer}{share}")
    for contender, entry in result.entries.items():
        line = f"    {contender:28}{1e3 * entry.seconds:10.1f} ms   error {entry.error:7.2%}"
        if entry.scratch_bytes is not None:
            line += f"   scratch {entry.scratch_bytes / 2**20:.1f} MiB"
        print(line if entry.launches is None else f"{line}   {entry.launches} launches", flush=True)
    for method in result.rational_ratios:
        print_rational(method, [result])


def draw_chart(results: dict[str, Result], machine: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(list(results), [result.ratio for result in results.values()], color="#2a6fbb")
    axes.bar_label(bars, fmt="%.1f×", padding=3)
    axes.axvline(1, color="#555555", linewidth=1, linestyle="--")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("speed of step() over the fastest peer")
    axes.set_title(machine, fontsize=9)
    figure.savefig(path, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default=torch.device("cpu"))
    parser.add_argument("--seed", type=int, default=0, help="draws the odd shapes")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", default=[""], help="parts of workloads' names")
    parser.add_argument("--methods", nargs="+", default=[], choices=rational.FORMULAS)
    parser.add_argument("--json", type=Path)
    parser.add_argument("--chart", type=Path)
    arguments = parser.parse_args()
    device = arguments.device
    if device.type == "cuda" and not torch.cuda.is_available():
        parser.error("this PyTorch sees no CUDA device")
    every = workloads.for_device(device.type, arguments.seed)
    chosen = {name: w for name, w in every.items() if any(part in name for part in arguments.only)}
    if not chosen:
        parser.error(f"no workload matches; choose from {', '.join(every)}")

    torch.manual_seed(arguments.seed)
    torch._dynamo.config.recompile_limit = 256  # Compiled peers meet one shape after another.
    machine = timing.machine(device)
    print(machine)
    peak, winograd = int16_peak(torch.get_num_threads()) if device.type == "cpu" else (0, 0)
    if peak:
        print(f"int16 peak: {peak / 1e9:.0f} billion operations a second", end=" ")
        print(f"({winograd / 1e9:.0f} with Winograd's inner product)")
    results = {}
    for name, workload in chosen.items():
        results[name] = run(workload, device, arguments.rounds, peak, arguments.methods)
        print_result(name, results[name])
    mean = statistics.geometric_mean(result.ratio for result in results.values())
    print(f"geometric mean: {mean:.2f}x")
    for method in arguments.methods:
        print_rational(method, list(results.values()))
    if arguments.json:
        records = {name: asdict(result) for name, result in results.items()}
        summary = {"machine": machine, "int16_peak": peak, "mean": mean, "workloads": records}
        arguments.json.write_text(json.dumps(summary, indent=2))
    if arguments.chart:
        draw_chart(results, machine, arguments.chart)


if __name__ == "__main__":
    main()
