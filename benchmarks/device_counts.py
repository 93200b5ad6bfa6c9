"""Counts the launches, memory traffic and host waits of a step on the simulated CUDA device.

    python -m benchmarks.device_counts [--only llama] [--dtype bfloat16] [--operations]

These are counts and not timings. No arithmetic is done, so it needs little time and memory.
"""

import argparse
from collections.abc import Callable

import torch
from torch import nn
from torch.optim import Optimizer

from muon_adamw import AutoMuonAdamW, MuonAdamW

from .simulated_device import Counts, SimulatedCuda


def _decoder(words: int, width: int, layers: list[dict[str, nn.Module]]) -> nn.Module:
    blocks = nn.ModuleList(map(nn.ModuleDict, layers))
    model = nn.ModuleDict({"embed": nn.Embedding(words, width), "layers": blocks})
    model["lm_head"] = nn.Linear(width, words, bias=False)
    model["lm_head"].weight = model["embed"].weight
    return model


def _attention(width: int, keys: int) -> dict[str, nn.Module]:
    sizes = {"q_proj": width, "k_proj": keys, "v_proj": keys, "o_proj": width}
    projections = {name: nn.Linear(width, size, bias=False) for name, size in sizes.items()}
    return projections | {"norm_1": nn.RMSNorm(width), "norm_2": nn.RMSNorm(width)}


def _gated(width: int, hidden: int) -> dict[str, nn.Module]:
    sizes = {"gate_proj": (width, hidden), "up_proj": (width, hidden), "down_proj": (hidden, width)}
    return {name: nn.Linear(*size, bias=False) for name, size in sizes.items()}


def llama() -> nn.Module:
    """Llama 3.2 1B."""
    return _decoder(128256, 2048, [_attention(2048, 512) | _gated(2048, 8192) for _ in range(16)])


def gpt2() -> nn.Module:
    """GPT-2 124M, whose queries, keys and values are one parameter."""
    layers = [{"block": nn.TransformerEncoderLayer(768, 12, 3072)} for _ in range(12)]
    return _decoder(50257, 768, layers)


def experts() -> nn.Module:
    """Four layers of 32 experts. `torch.optim.Muon` takes no stacks, so each is a module."""

    def mixture() -> nn.Module:
        return nn.ModuleList(nn.ModuleDict(_gated(2048, 768)) for _ in range(32))

    layers = [_attention(2048, 512) | {"experts": mixture()} for _ in range(4)]
    return _decoder(32000, 2048, layers)


def swin() -> nn.Module:
    """The stages of Swin-B: many shapes, most of them small."""
    widths = [128] * 2 + [256] * 2 + [512] * 18 + [1024] * 2
    layers = [{"block": nn.TransformerEncoderLayer(width, 4, 4 * width)} for width in widths]
    return _decoder(1000, 1024, layers)


def pytorch(model: nn.Module) -> list[Optimizer]:
    hidden = {id(p): p for p in model["layers"].parameters() if p.ndim == 2}
    rest = [p for p in model.parameters() if id(p) not in hidden]
    return [torch.optim.Muon(hidden.values()), torch.optim.AdamW(rest, fused=True)]


MODELS = {build.__name__: build for build in (llama, gpt2, experts, swin)}
CONTENDERS: dict[str, Callable[[nn.Module], list[Optimizer]]] = {
    "torch.optim.Muon and fused AdamW": pytorch,
    "MuonAdamW": lambda model: [MuonAdamW.from_model(model)],
    "AutoMuonAdamW": lambda model: [AutoMuonAdamW(model.parameters(), model=model)],
    "MuonAdamW, capturable": lambda model: [MuonAdamW.from_model(model, capturable=True)],
}


def count(model: str, contender: str, dtype: torch.dtype = torch.float32) -> Counts:
    """Of the second step."""
    with SimulatedCuda(arithmetic=False) as gpu:
        with torch.device("cuda:0"):
            module = MODELS[model]().to(dtype)
        optimizers = CONTENDERS[contender](module)
        for parameter in module.parameters():
            parameter.grad = torch.empty_like(parameter)
        for _ in range(2):
            with gpu.counting() as counts:
                for optimizer in optimizers:
                    optimizer.step()
    return counts


def _figures(counts: Counts) -> list[float]:
    outside = counts.bytes_outside_products / 1e9
    everything = outside + counts.bytes_in_products / 1e9
    return [counts.launches, outside, everything, counts.flops_by_dtype.total() / 1e12]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--operations", action="store_true", help="list what each one costs")
    arguments = parser.parse_args()
    print("| Model | Optimizer | Launches | GB outside products | GB in all | TFLOP | Waits |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for model in arguments.only:
        peer = None
        for contender in CONTENDERS:
            figures = _figures(counts := count(model, contender, getattr(torch, arguments.dtype)))
            pairs = zip(figures, peer := peer or figures, strict=True)
            cells = " | ".join(
                f"{own:,.{1 * isinstance(own, float)}f} ({own / theirs:.2f}×)"
                for own, theirs in pairs
            )
            print(f"| {model} | {contender} | {cells} | {len(counts.waits)} |", flush=True)
            for name, moved in counts.bytes_by_operation.most_common() * arguments.operations:
                launches = counts.launches_by_operation[name]
                print(f"    {name}: {launches} launches, {moved / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
