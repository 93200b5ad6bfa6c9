"""Python, the slice API and candle take the same steps from the same inputs."""

import pytest
import rust_replay
import torch
from safetensors.torch import load_file

SHAPES = {"embed": (50, 24), "qkv": (72, 24), "up": (96, 24), "down": (24, 96), "bias": (96,)}
PARAMETERS = dict.fromkeys(SHAPES, ("hidden", 1)) | {
    "embed": ("embedding", 1),
    "qkv": ("hidden", 3),
    "bias": ("bias", 1),
}


@pytest.fixture(scope="module", autouse=True)
def _current_program():
    if not rust_replay.PROGRAM.exists():
        pytest.skip("compiling candle takes minutes; run `cargo test --workspace --release` first")
    rust_replay.build()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"ns_dtype": "float32", "nesterov": False, "maximize": True, "amsgrad": True},
        {"ns_dtype": "float64", "normuon_beta2": 0.9, "cautious_decay": True, "betas": (0.8, 0.9)},
        {"ns_coefficients": "polar_express", "lr_scale": "spectral", "weight_decay": 0.3},
        {"lr_scale": "graft_adamw", "betas": (0.9, 0.999)},
        {"lr_scale": "graft_adamw", "ns_dtype": "float32", "normuon_beta2": 0.9, "nesterov": False},
    ],
)
def test_the_same_steps(tmp_path, options):
    generator = torch.Generator().manual_seed(0)
    start, *gradients = (
        {name: torch.randn(shape, generator=generator) for name, shape in SHAPES.items()}
        for _ in range(7)
    )
    del gradients[0]["up"], gradients[2]["embed"]
    gradients[3]["bias"][5] = torch.nan
    options = options | {"lr": 0.02}

    expected = {name: weight.clone() for name, weight in start.items()}
    optimizer = rust_replay.python_optimizer(PARAMETERS, expected, **options)

    def train():
        for step in gradients:
            for name, weight in expected.items():
                weight.grad = step.get(name)
            optimizer.step()

    with pytest.warns(RuntimeWarning, match="skipped a step"):
        train()

    results = {}
    with rust_replay.replay(tmp_path, PARAMETERS, start, gradients, **options) as run:
        for engine in ("slices", "candle", "operations"):
            for step in range(len(gradients)):
                run(f"{engine} step {step}")
            run(f"{engine} save {tmp_path / engine}")
            results[engine] = load_file(tmp_path / engine)

    for name, (role, _) in PARAMETERS.items():
        slices, candle, operations = (weights[name] for weights in results.values())
        moved = (expected[name] - start[name]).norm()
        assert torch.equal(slices, candle)
        if role == "hidden":
            assert torch.equal(slices, expected[name])
        # PyTorch's AdamW rounds in another order, and candle's products are float32, not int16.
        assert (slices - expected[name]).norm() < 1e-5 * moved
        is_int16 = role == "hidden" and "ns_dtype" not in options
        assert (operations - expected[name]).norm() < (1e-2 if is_int16 else 2e-5) * moved
