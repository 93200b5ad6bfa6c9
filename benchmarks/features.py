"""Times what is not the default step against the default step: python -m benchmarks.features."""

import argparse
import itertools
import statistics
import time
import timeit
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from muon_adamw import MuonAdamW, zeropower_via_newton_schulz
from muon_adamw.tools.benchmark import timing, workloads
from muon_adamw.tools.benchmark.contenders import ours, parameter_for
from muon_adamw.tools.benchmark.workloads import Workload, gpt_layer, linear, llama_layer

from . import contenders

CPU = torch.device("cpu")
ROUNDS = 5
SAMPLES = {
    "toy": 4 * gpt_layer(128),
    "GPT-2 layer": gpt_layer(768),
    "SmolLM2 layers": 2 * llama_layer(576, 192, 1536),
    "experts": [workloads.stack(16, 256, 768)],
    "heads": 4 * [linear(64, 768, parts=36)],
    "LoRA": workloads.lora(),
}
Steps = dict[str, Callable[[], object]]


def relative(
    title: str,
    steps: Steps,
    rounds: int = ROUNDS,
    prepare: Callable[[str], object] = lambda _: None,
) -> list[float]:
    """Prints and returns the time of each step over that of the first."""
    for step in steps.values():
        step()
    (base_name, base), *others = timing.interleaved(steps, rounds, CPU, prepare).items()
    cells = ", ".join(f"{name} {seconds / base:.2f}" for name, seconds in others)
    print(f"{title}: {base_name} {1e3 * base:.1f} ms = 1, {cells}", flush=True)
    return [seconds / base for _, seconds in others]


def precisions() -> None:
    for dtype in (torch.float32, torch.float64):
        ratios = []
        for name, workload in SAMPLES.items():
            grads = [grad.to(dtype) for grad in workloads.gradients(workload, CPU)]
            steps = {
                "native": ours(workload, grads, ns_dtype=dtype).step,
                "plain": ours(workload, grads, ns_dtype=dtype, ns_backend="plain").step,
                "pre-stacked loop": contenders.batched_loop(workload, grads, dtype).step,
            }
            ratios.append(relative(f"{dtype}, {name}", steps, 3))
        means = map(statistics.geometric_mean, zip(*ratios, strict=True))
        print("{}, geometric mean: plain {:.2f}, pre-stacked loop {:.2f}".format(dtype, *means))


def interfaces() -> None:
    for name in ("toy", "GPT-2 layer", "heads"):
        workload = SAMPLES[name]
        grads = workloads.gradients(workload, CPU)
        stacks = [grad.view(weight.view) for weight, grad in zip(workload, grads, strict=True)]
        steps: Steps = {
            "step": ours(workload, grads).step,
            "zeropower": lambda stacks=stacks: list(map(zeropower_via_newton_schulz, stacks)),
            "transposed": ours(workload, [grad.T.contiguous().T for grad in grads]).step,
        }
        relative(name, steps)
    for shape in [(128, 128), (512, 128), (768, 768)]:
        (grad,) = workloads.gradients([linear(*shape)], CPU)
        steps = {
            "step": ours([linear(*shape)], [grad]).step,
            "zeropower": partial(zeropower_via_newton_schulz, grad),
        }
        relative("one {}x{}".format(*shape), steps)
    workload = workloads.resnet50()
    grads = workloads.gradients(workload, CPU)
    turned = [grad.contiguous(memory_format=torch.channels_last) for grad in grads]
    relative(
        "ResNet-50",
        {"step": ours(workload, grads).step, "channels-last": ours(workload, turned).step},
    )


def variants() -> None:
    options = {
        "default": {},
        "NorMuon": {"normuon_beta2": 0.95},
        "cautious decay": {"cautious_decay": True},
        "track_updates": {"track_updates": True},
    }
    for name in ("toy", "GPT-2 layer", "heads"):
        workload = SAMPLES[name]
        grads = workloads.gradients(workload, CPU)
        steps = {key: ours(workload, grads, **each).step for key, each in options.items()}
        halves = [grad.bfloat16() for grad in grads]
        steps["bfloat16 parameters"] = ours(workload, halves, master_weights=True).step
        relative(name, steps, 9)


def graft() -> None:
    """The least processor time on one thread, of steps that take turns."""
    samples = {
        "768x768": 4 * [linear(768, 768)],
        "768x3072": 4 * [linear(768, 3072)],
        "heads": SAMPLES["heads"],
        "768x8": 96 * [linear(768, 8)],
        "toy": SAMPLES["toy"],
    }
    usual = torch.get_num_threads()
    torch.set_num_threads(1)
    for (name, workload), normuon in itertools.product(samples.items(), (None, 0.95)):
        make = partial(ours, workload, workloads.gradients(workload, CPU), normuon_beta2=normuon)
        steps = make().step, make(lr_scale="graft_adamw").step
        turns = [
            [timeit.timeit(s, timer=time.thread_time, number=1) for s in steps] for _ in range(15)
        ]
        fixed, grafted = map(min, zip(*turns, strict=True))
        print(f"{name}, NorMuon {normuon}: {1e3 * fixed:.1f} ms = 1, graft {grafted / fixed:.2f}")
    torch.set_num_threads(usual)


def tables() -> None:
    """The least processor time on one thread, which other programs disturb little."""
    options = {
        "default": {},
        **{name: {"ns_coefficients": name} for name in ("you", "polar_express")},
        **{f"{count} steps": {"ns_steps": count} for count in (6, 7, 8, 9, 10, 12)},
    }
    usual = torch.get_num_threads()
    torch.set_num_threads(1)
    for name in ("toy", "GPT-2 layer", "heads"):
        grads, seconds = workloads.gradients(SAMPLES[name], CPU), {}
        for key, each in options.items():
            timer = timeit.Timer(ours(SAMPLES[name], grads, **each).step, timer=time.thread_time)
            seconds[key] = min(timer.repeat(3, 1))
        print(
            name,
            *(f"{key} {each / seconds['default']:.2f}" for key, each in seconds.items()),
            sep=", ",
        )
    torch.set_num_threads(usual)


def scaling() -> None:
    def step_of(workload: Workload) -> Callable[[], object]:
        return ours(workload, workloads.gradients(workload, CPU)).step

    alone = {"one 768x768": [linear(768, 768)], "one 1536x4096": [linear(1536, 4096)]}
    usual, square = torch.get_num_threads(), torch.ones(1024, 1024)
    steps = {"control: PyTorch's own product": lambda: square @ square}
    steps |= {name: step_of(workload) for name, workload in (SAMPLES | alone).items()}
    threads = {"two threads": 2, "one": 1}
    for name, step in steps.items():
        relative(
            name,
            dict.fromkeys(threads, step),
            prepare=lambda turn: torch.set_num_threads(threads[turn]),
        )
    torch.set_num_threads(usual)
    layer = gpt_layer(256)
    relative("256 wide", {"4 layers": step_of(4 * layer), "40 layers": step_of(40 * layer)})


def scratch() -> None:
    """Scratch memory over 1,000 steps, with and without a limit."""
    workload = SAMPLES["toy"]
    for limit in (None, 1 << 20):
        contender = ours(workload, workloads.gradients(workload, CPU), ns_batch_max_bytes=limit)
        sizes = set()
        for _ in range(1000):
            contender.step()
            sizes.add(contender.optimizer._pipeline.backends.native.cpu.scratch_bytes)
        print(f"ns_batch_max_bytes={limit}: from {min(sizes):,} to {max(sizes):,} bytes")


def host_overhead() -> None:
    """The same 2,000 matrices as separate parameters, and as one."""
    apart, together = 2000 * [linear(8, 8)], [workloads.stack(2000, 8, 8)]
    optimizers = {
        name: ours(workload, workloads.gradients(workload, CPU)).optimizer
        for name, workload in {"apart": apart, "together": together}.items()
    }
    vectors = [[parameter_for(torch.randn(8)) for _ in range(2000)] for _ in range(2)]
    optimizers["AdamW side"] = MuonAdamW([{"params": vectors[0], "algorithm": "adamw"}])
    optimizers["fused AdamW"] = torch.optim.AdamW(vectors[1], fused=True)

    def renew_gradients(name: str) -> None:
        """As a backward pass does. A new tensor costs more to look at than a known one."""
        for parameter in optimizers[name].param_groups[0]["params"]:
            parameter.grad = parameter.grad.clone()

    steps = {name: optimizer.step for name, optimizer in optimizers.items()}
    seconds = timing.interleaved(steps, ROUNDS, CPU, renew_gradients)
    each = {name: 1e6 * total / 2000 for name, total in seconds.items()}
    print(
        f"microseconds per parameter: Muon's host overhead {each['apart'] - each['together']:.2f}; "
        f"whole AdamW side {each['AdamW side']:.2f}, torch.optim.AdamW {each['fused AdamW']:.2f}"
    )


def hybrid() -> None:
    """All of GPT-2 124M, against the fastest kind of loop plus fused AdamW."""
    workload = 12 * gpt_layer(768)
    grads = workloads.gradients(workload, CPU)
    shapes = [(50257, 768), (1024, 768), *74 * [(768,)], *12 * [(2304,), (3072,)]]
    other_grads = [torch.randn(shape) for shape in shapes]

    def others() -> list[Tensor]:
        return [parameter_for(grad) for grad in other_grads]

    def whole(**options: bool) -> Callable[[], object]:
        optimizer = ours(workload, grads, **options).optimizer
        optimizer.add_param_group({"params": others(), "algorithm": "adamw"})
        return optimizer.step

    dtype = max((torch.float32, torch.bfloat16), key=timing.product_rate)
    loop = contenders.batched_loop(workload, grads, dtype).step
    adamw = torch.optim.AdamW(others(), fused=True).step
    steps = {
        "ours": whole(),
        "track_updates": whole(track_updates=True),
        "peer": lambda: (loop(), adamw()),
    }
    relative("GPT-2 124M, both sides", steps, 3)


def main() -> None:
    steps = precisions, interfaces, variants, graft, tables
    parts = {f.__name__: f for f in (*steps, scaling, scratch, host_overhead, hybrid)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    print(timing.machine())
    for name in arguments.only:
        print(f"\n{name}")
        parts[name]()


if __name__ == "__main__":
    main()
