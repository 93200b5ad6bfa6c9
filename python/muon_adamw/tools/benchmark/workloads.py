"""The Muon matrices of real models, with gradients whose spectra are like real ones."""

import math
import random
from collections import Counter
from dataclasses import dataclass

import torch
from torch import Tensor

# Singular value i of distilgpt2's gradients falls about as 1 / i to this power.
SPECTRUM_DECAY = 1.1


@dataclass(frozen=True)
class Weight:
    """A parameter's shape, and its view as (count, rows, columns)."""

    shape: tuple[int, ...]
    view: tuple[int, int, int]


Workload = list[Weight]


def linear(rows: int, columns: int, parts: int = 1) -> Weight:
    return Weight((parts * rows, columns), (parts, rows, columns))


def stack(count: int, rows: int, columns: int) -> Weight:
    return Weight((count, rows, columns), (count, rows, columns))


def convolution(outputs: int, inputs: int, kernel: int) -> Weight:
    return Weight((outputs, inputs, kernel, kernel), (1, outputs, inputs * kernel**2))


def gpt_layer(width: int) -> Workload:
    attention = [linear(width, width, parts=3), linear(width, width)]
    return [*attention, linear(4 * width, width), linear(width, 4 * width)]


def llama_layer(width: int, key_width: int, hidden: int) -> Workload:
    attention = 2 * [linear(width, width), linear(key_width, width)]
    return [*attention, linear(hidden, width), linear(hidden, width), linear(width, hidden)]


def resnet50() -> Workload:
    weights: Workload = []
    inputs = 64
    for width, blocks in [(64, 3), (128, 4), (256, 6), (512, 3)]:
        weights.append(convolution(4 * width, inputs, 1))
        for _ in range(blocks):
            weights += [convolution(width, inputs, 1), convolution(width, width, 3)]
            weights.append(convolution(inputs := 4 * width, width, 1))
    return weights


def lora() -> Workload:
    ranks = [(rank, width) for rank in (8, 16, 32, 64) for width in (768, 2048)]
    return 12 * [weight for r, width in ranks for weight in (linear(r, width), linear(width, r))]


def odd_shapes(seed: int) -> Workload:
    draw = random.Random(seed)

    def side() -> int:
        return round(math.exp(draw.uniform(math.log(20), math.log(1500)))) | 1

    return [linear(side(), side()) for _ in range(64)]


def for_device(device_type: str, seed: int) -> dict[str, Workload]:
    if device_type == "cpu":
        return {
            "toy, 128 wide": 4 * gpt_layer(128),
            "GPT-2 124M": 12 * gpt_layer(768),
            "SmolLM2-135M": 30 * llama_layer(576, 192, 1536),
            "Llama 3.2 1B layer": llama_layer(2048, 512, 8192),
            "ResNet-50": resnet50(),
            "192 experts": 3 * [stack(64, 256, 768)],
            "432 heads": 12 * [linear(64, 768, parts=36)],
            "LoRA": lora(),
            "one 1536x4096": [linear(1536, 4096)],
            "odd shapes": odd_shapes(seed),
        }
    return {
        "GPT-2 124M": 12 * gpt_layer(768),
        "Llama 3.2 1B": 16 * llama_layer(2048, 512, 8192),
        "384 experts": 6 * [stack(64, 768, 2048)],
        "768 heads": 16 * [linear(128, 2048, parts=48)],
        "ResNet-50": resnet50(),
        "odd shapes": odd_shapes(seed),
    }


def for_command() -> dict[str, Workload]:
    """The same on every device, from the least work to the most. The last needs about 4 GB."""
    return {
        "toy GPT, 128 wide": 4 * gpt_layer(128),
        "LoRA, ranks 8 to 64": lora(),
        "SmolLM2-135M, 2 layers": 2 * llama_layer(576, 192, 1536),
        "64 experts of 256x768": [stack(64, 256, 768)],
        "ResNet-50": resnet50(),
        "GPT-2 124M": 12 * gpt_layer(768),
        "Llama 3.2 1B, 2 layers": 2 * llama_layer(2048, 512, 8192),
    }


def matrix_counts(workload: Workload) -> Counter[tuple[int, int]]:
    """How many matrices there are of each (short side, long side)."""
    counts: Counter[tuple[int, int]] = Counter()
    for count, rows, columns in (weight.view for weight in workload):
        counts[min(rows, columns), max(rows, columns)] += count
    return counts


def gradients(workload: Workload, device: torch.device) -> list[Tensor]:
    """One matrix is drawn per shape. Its copies differ by the signs of their rows."""
    drawn: dict[tuple[int, int], Tensor] = {}
    for short, long in matrix_counts(workload):
        spectrum = torch.arange(1, short + 1, device=device) ** -SPECTRUM_DECAY
        mixing = torch.randn(short, short, device=device) * spectrum
        drawn[short, long] = mixing @ torch.randn(short, long, device=device) / 1e3
    grads = []
    for weight in workload:
        count, rows, columns = weight.view
        matrix = drawn[rows, columns] if rows <= columns else drawn[columns, rows].T.contiguous()
        signs = torch.randn(count, rows, 1, device=device).sign()
        grads.append((signs * matrix).view(weight.shape))
    return grads
