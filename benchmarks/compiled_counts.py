"""Counts the memory traffic of `ns_compile=True`, from the kernels that Inductor plans on a CPU.

    python -m benchmarks.compiled_counts [--dtype bfloat16] [--kernels]

Inductor fuses by other rules for a GPU, so this is an estimate. No code is generated or run.
"""

import argparse
from unittest import mock

import torch
from torch._inductor.graph import GraphLowering

from muon_adamw import MuonAdamW
from muon_adamw.backends import compiled, programs

from .simulated_device import SimulatedCuda

SHAPES = [(256, 256), (1024, 256)]
"""Traffic for each element depends only on the ratio of the sides."""
COUNT = 2


class _Planned(Exception):
    """Stops the compiler."""


def planned_kernels(shape: tuple[int, int], dtype: torch.dtype, **options: object) -> list[tuple]:
    """The name and the bytes of each kernel of a batch's step, but for the matrix products."""
    kernels = []

    def plan(graph: GraphLowering) -> None:
        graph._update_scheduler()
        for node in graph.scheduler.nodes:
            name = getattr(node.node, "python_kernel_name", None) or node.get_name()
            if "bmm" not in name:
                kernels.append((name, node.get_read_write_buffers_sizes()))
            elif node.node.kwargs.get("beta"):  # The addend is copied into the result.
                kernels.append(("copy", 2 * node.get_write_buffer_sizes()))
        raise _Planned

    group = {"params": _weights(shape, dtype, "cpu"), "algorithm": "muon"}
    optimizer = MuonAdamW([group], ns_backend="torch", ns_compile=True, **options)
    with (
        mock.patch.object(GraphLowering, "compile_to_module", plan),
        mock.patch.object(compiled, "DEVICES", {"cpu"}),
        mock.patch.object(programs, "FAST_FLOAT16_DEVICES", {"cpu"}),
        torch._inductor.config.patch(force_disable_caches=True),
    ):
        try:
            optimizer.step()
        except torch._inductor.exc.InductorError as error:
            if not isinstance(error.inner_exception, _Planned):
                raise
    scan = sum(p.grad.nbytes for p in group["params"])
    return [*kernels, ("gradient check", scan)]


def _weights(shape: tuple[int, int], dtype: torch.dtype, device: str) -> list[torch.Tensor]:
    weights = [torch.zeros(shape, dtype=dtype, device=device) for _ in range(COUNT)]
    for weight in weights:
        weight.requires_grad_().grad = torch.zeros_like(weight)
    return weights


def peer_bytes(shape: tuple[int, int], dtype: torch.dtype) -> int:
    with SimulatedCuda(arithmetic=False) as gpu:
        optimizer = torch.optim.Muon(_weights(shape, dtype, "cuda:0"))
        for _ in range(2):
            with gpu.counting() as counts:
                optimizer.step()
    return counts.bytes_outside_products


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--kernels", action="store_true", help="list what each one moves")
    arguments = parser.parse_args()
    dtype = getattr(torch, arguments.dtype)
    print("| Shape | lr_scale | Kernels | Bytes for each element | Of torch.optim.Muon's |")
    print("|---|---|--:|--:|--:|")
    for shape in SHAPES:
        elements, peer = COUNT * shape[0] * shape[1], peer_bytes(shape, dtype)
        for scale in ("match_rms_adamw", "graft_adamw"):
            storage = {"state_dtype": "auto", "master_weights": "auto"}
            kernels = planned_kernels(shape, dtype, lr_scale=scale, **storage)
            moved = sum(size for _, size in kernels)
            cells = shape, scale, len(kernels), f"{moved / elements:.1f}", f"{moved / peer:.2f}×"
            print("|", " | ".join(map(str, cells)), "|", flush=True)
            for name, size in kernels * arguments.kernels:
                print(f"    {name}: {size / elements:.2f}")


if __name__ == "__main__":
    main()
