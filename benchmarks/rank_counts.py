"""Counts what a step costs one rank of many on a GPU: python -m benchmarks.rank_counts.

The device is simulated and the other ranks are PyTorch's fake process group, so nothing is computed
or sent. `--host-time` instead times Python's part of a step on DTensors.
"""

import argparse
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

from muon_adamw import MuonAdamW
from muon_adamw.distributed.context import DistributedContext
from muon_adamw.distributed.ranks import ManyRanks
from muon_adamw.tools.benchmark import timing, workloads

from .simulated_device import SimulatedCuda

MODELS = {
    "Llama 3.2 1B": 16 * workloads.llama_layer(2048, 512, 8192),
    "512 experts": 2 * [workloads.stack(128, 1536, 2048), workloads.stack(128, 2048, 768)],
}


class RankCounts(NamedTuple):
    buffer_bytes: int
    launches: int
    waits: int


@contextmanager
def like_nccl() -> Iterator[None]:
    """Process groups say that they take only tensors on a GPU."""
    with (
        mock.patch.object(dist, "get_backend_config", return_value="cuda:nccl"),
        mock.patch.object(torch.cuda, "get_device_capability", return_value=(9, 0)),
    ):
        yield


@contextmanager
def first_rank_of(ranks: int) -> Iterator[None]:
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    try:
        yield
    finally:
        dist.destroy_process_group()


def first_shard(shape: tuple[int, ...], mesh: DeviceMesh) -> Tensor:
    """Rank 0's, as `fully_shard` cuts it."""
    rows = torch.zeros(-(-shape[0] // mesh.size()), *shape[1:], device=mesh.device_type)
    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(rows, mesh, [Shard(0)], shape=torch.Size(shape), stride=stride)


def with_gradient(weight: Tensor) -> Tensor:
    parameter = torch.nn.Parameter(weight)
    parameter.grad = torch.zeros_like(weight)
    return parameter


def count_step(workload: workloads.Workload, ranks: int, layout: str, **options: Any) -> RankCounts:
    """The second step, under "DDP" or "FSDP2"."""
    with first_rank_of(ranks), like_nccl(), SimulatedCuda(arithmetic=False) as gpu:
        mesh = DeviceMesh.from_group(dist.group.WORLD, "cuda")
        groups: dict[object, dict[str, Any]] = {}
        for shape, view in ((weight.shape, weight.view) for weight in workload):
            weight = (
                first_shard(shape, mesh) if layout == "FSDP2" else torch.empty(shape, device="cuda")
            )
            muon_shape = view if view[0] > 1 else None
            group = {"params": [], "algorithm": "muon", "muon_shape": muon_shape}
            groups.setdefault(muon_shape, group)["params"].append(with_gradient(weight))
        replicas = dist.group.WORLD if layout == "DDP" else None
        optimizer = MuonAdamW(groups.values(), process_group=replicas, **options)
        optimizer.step()
        memory = mock.patch.object(
            DistributedContext, "memory", autospec=True, side_effect=DistributedContext.memory
        )
        with gpu.counting() as counts, memory as requests:
            optimizer.step()
    size = sum(call.args[1] for call in requests.call_args_list)
    return RankCounts(size, counts.launches, len(counts.waits))


def print_counts() -> None:
    print("| Model | Layout | Ranks | Buffers, MiB | Launches | Host waits |")
    print("|---|---|--:|--:|--:|--:|")
    for name, workload in MODELS.items():
        for layout in ("DDP", "FSDP2"):
            for ranks in (8, 64, 256):
                size, launches, waits = count_step(workload, ranks, layout)
                print(f"| {name} | {layout} | {ranks} | {size >> 20:,} | {launches:,} | {waits} |")


@first_rank_of(8)
def print_host_time() -> None:
    """The tensors of a Llama with 32 layers, so narrow that reading them takes no time."""
    mesh = DeviceMesh.from_group(dist.group.WORLD, "cpu")
    matrices = [weight.shape for weight in 32 * workloads.llama_layer(16, 8, 32)]
    sides = {"muon": matrices, "adamw": 65 * [(16,)] + [(64, 16)]}
    optimizer = MuonAdamW(
        [
            {"algorithm": name, "params": [with_gradient(first_shard(s, mesh)) for s in shapes]}
            for name, shapes in sides.items()
        ],
        ns_backend="torch",
    )
    marks: dict[str, list[float]] = {"start": [], "prepare": [], "agree": []}

    def marking(name: str) -> Any:
        original = getattr(ManyRanks, name)

        def marked(*arguments: Any) -> Any:
            marks[name].append(time.perf_counter())
            return original(*arguments)

        return mock.patch.object(ManyRanks, name, marked)

    with marking("prepare"), marking("agree"):
        for _ in range(30):
            marks["start"].append(time.perf_counter())
            optimizer.step()
    print(f"{timing.machine()}, 290 DTensors on {mesh.size()} ranks")
    for label, end in {"checks": "prepare", "all before the ranks agree": "agree"}.items():
        seconds = [after - before for before, after in zip(marks["start"], marks[end], strict=True)]
        print(f"    {label}: {1e3 * statistics.median(seconds):.1f} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--host-time", action="store_true")
    print_host_time() if parser.parse_args().host_time else print_counts()
