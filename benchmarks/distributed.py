"""Times `step()` under DDP and FSDP2, one thread a rank:

torchrun --standalone --nproc-per-node 2 -m benchmarks.distributed
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.profiler import ProfilerActivity, profile

from muon_adamw.tools.benchmark import contenders, timing, workloads
from muon_adamw.tools.benchmark.contenders import DECAY, LR, MOMENTUM, A, B, C

Step = Callable[[], object]


def float32_loop(grads: list[DTensor]) -> Step:
    """Each rank gathers each direction, iterates on it in float32, and keeps its own rows."""
    weights, momenta = ([torch.zeros_like(grad) for grad in grads] for _ in range(2))

    def step() -> None:
        for weight, grad, momentum in zip(weights, grads, momenta, strict=True):
            x = grad.add(momentum.mul_(MOMENTUM).add_(grad), alpha=MOMENTUM).full_tensor()
            x = x.T if (tall := x.size(0) > x.size(1)) else x
            x = x / (x.norm() + 1e-7)
            for _ in range(5):
                r = x @ x.T
                x = torch.addmm(x, torch.addmm(r, r, r, beta=B, alpha=C), x, beta=A)
            update = shard(x.T if tall else x, grad.device_mesh)
            weight.mul_(1 - LR * DECAY).sub_(update, alpha=LR * 0.2 * x.size(1) ** 0.5)

    return step


def shard(tensor: Tensor, mesh: dist.DeviceMesh) -> DTensor:
    """As `fully_shard` leaves a parameter and its gradient."""
    return distribute_tensor(tensor, mesh, [Shard(0)], src_data_rank=None)


def build_steps(layers: int, width: int) -> dict[str, Step]:
    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    workload = layers * workloads.llama_layer(width, width, 4 * width)
    grads = workloads.gradients(workload, torch.device("cpu"))
    shards = [shard(grad, mesh) for grad in grads]
    steps = {
        "DDP, unshared": contenders.ours(workload, grads).step,
        "DDP, shared": contenders.ours(workload, grads, process_group=dist.group.WORLD).step,
        "FSDP2, MuonAdamW": contenders.ours(workload, shards).step,
        "FSDP2, float32 loop": float32_loop(shards),
    }
    # Without bfloat16 instructions its step would take minutes.
    is_hopeful = [3 * timing.product_rate(torch.bfloat16) > timing.product_rate(torch.float32)]
    dist.broadcast_object_list(is_hopeful)
    if is_hopeful[0]:
        params = [contenders.parameter_for(grad) for grad in shards]
        peer = torch.optim.Muon(params, LR, DECAY, MOMENTUM, adjust_lr_fn="match_rms_adamw")
        steps["FSDP2, torch.optim.Muon"] = peer.step
    return steps


def count_collectives(step: Step) -> int:
    with profile(activities=[ProfilerActivity.CPU]) as recorded:
        step()
    return sum(event.name.startswith("gloo:") for event in recorded.events())


def seconds_of(step: Step) -> float:
    """Until the last rank has finished."""
    dist.barrier()
    start = time.perf_counter()
    step()
    dist.barrier()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--width", type=int, default=768)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    dist.init_process_group("gloo")

    steps = build_steps(arguments.layers, arguments.width)
    collectives = {name: count_collectives(step) for name, step in steps.items()}  # Warms up, too.
    rounds = [
        {name: seconds_of(step) for name, step in steps.items()} for _ in range(arguments.rounds)
    ]
    seconds = {name: statistics.median(each[name] for each in rounds) for name in steps}
    if dist.get_rank() == 0:
        print(f"{timing.machine()}, {dist.get_world_size()} ranks")
        for name in steps:
            print(f"    {name:26}{1e3 * seconds[name]:9.0f} ms{collectives[name]:7} collectives")
        peer = min(list(steps)[3:], key=seconds.__getitem__)
        print(f"DDP: {seconds['DDP, unshared'] / seconds['DDP, shared']:.2f}x the unshared step")
        print(
            f"FSDP2: {seconds[peer] / seconds['FSDP2, MuonAdamW']:.2f}x the fastest peer ({peer})"
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
