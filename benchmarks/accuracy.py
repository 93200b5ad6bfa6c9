"""The error on real gradients, beside the plain bfloat16 loop's: python -m benchmarks.accuracy."""

import statistics
from collections import defaultdict

import torch
from tests.inputs import distilgpt2_layers
from tests.reference import error, plain_loop
from tests.runs import update_of

CONTENDERS = {
    "The plain loop in bfloat16": lambda matrix: plain_loop(matrix, torch.bfloat16, emulate=True),
    "Native, default": update_of,
    "Native, float32": lambda matrix: update_of(matrix, ns_dtype=torch.float32),
}


def main() -> None:
    errors = defaultdict(list)
    for layer in distilgpt2_layers()[::2]:
        others = layer.attn.c_proj, layer.mlp.c_fc, layer.mlp.c_proj
        for matrix in *layer.attn.c_attn.weight.grad.chunk(3, 1), *(m.weight.grad for m in others):
            exact = plain_loop(matrix, torch.float64)
            for name, contender in CONTENDERS.items():
                errors[name].append(100 * error(contender(matrix.contiguous()), exact))
    print("| | Least | Median | Most |\n|---|---|---|---|")
    for name, each in errors.items():
        print(f"| {name} | {min(each):.2g}% | {statistics.median(each):.2g}% | {max(each):.2g}% |")


if __name__ == "__main__":
    main()
