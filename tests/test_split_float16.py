"""float32 runs as float16 products, on the simulated device."""

import pytest
import torch
from inputs import correlated_matrix
from reference import allowed_error, error, plain_loop
from runs import update_of

from muon_adamw.backends import split_float16


@pytest.fixture
def any_side(monkeypatch):
    monkeypatch.setattr(split_float16, "SMALLEST_SIDE", 1)


def types_of_products(gpu, side, **options):
    with gpu.counting() as counts:
        update_of(torch.empty(side, 2 * side, device="cuda:0"), **options)
    return set(counts.flops_by_dtype)


@pytest.mark.parametrize(
    ("side", "capability", "options", "has_float32"),
    [
        (1024, (9, 0), {"ns_steps": 8}, False),
        (1024, (8, 0), {"ns_coefficients": "polar_express"}, False),
        (512, (9, 0), {"ns_steps": 8}, True),
        (1024, (8, 9), {"ns_steps": 8}, True),
        (1024, (9, 0), {"ns_dtype": torch.float32}, True),
    ],
    ids=str,
)
def test_only_large_matrices_on_fast_tensor_cores_are_split(
    gpu, monkeypatch, side, capability, options, has_float32
):
    gpu.arithmetic = False
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        assert (torch.float32 in types_of_products(gpu, side, **options)) == has_float32


@pytest.mark.usefixtures("any_side")
@pytest.mark.parametrize("steps", [6, 8, 12])
def test_the_accuracy_contract_holds(gpu, steps):
    matrices = [correlated_matrix(seed, 60) for seed in range(steps, steps + 6)]
    matrices += [torch.randn(2, 40).repeat(50, 1), 60 * torch.eye(60) - 1]
    for matrix in matrices:
        exact = plain_loop(matrix, torch.float64, steps)
        with gpu.counting() as counts:
            result = update_of(matrix.to("cuda:0"), ns_steps=steps)
        assert torch.float32 not in counts.flops_by_dtype
        assert error(result, exact) <= allowed_error(matrix, torch.bfloat16, exact, steps=steps)
