"""Our Muon side does what PyTorch's documentation says of torch.optim.Muon."""

import math

import pytest
import torch
from torch import nn

from muon_adamw import MuonAdamW

ADJUST_LR = {
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
    "spectral": lambda rows, columns: math.sqrt(rows / columns),
}


def optimizer_of(weight, **options):
    return MuonAdamW([{"params": [weight], "algorithm": "muon"}], **options)


def run(shape=(6, 10), **options):
    """Returns the first weight, three gradients and the last weight."""
    torch.manual_seed(0)
    start, *gradients = torch.randn(4, *shape, dtype=torch.float64)
    weight = nn.Parameter(start.clone())
    optimizer = optimizer_of(weight, ns_dtype=torch.float64, **options)
    for weight.grad in gradients:
        optimizer.step()
    return start, gradients, weight.detach()


@pytest.mark.parametrize("shape", [(6, 10), (10, 6)])
@pytest.mark.parametrize("lr_scale", ADJUST_LR)
@pytest.mark.parametrize("nesterov", [False, True])
def test_the_documented_algorithm(shape, lr_scale, nesterov):
    lr, decay, mu, (a, b, c), steps, eps = 0.05, 0.3, 0.7, (2.0, -1.5, 0.5), 4, 0.25
    theta, gradients, result = run(
        shape,
        **{"lr": lr, "weight_decay": decay, "momentum": mu, "nesterov": nesterov},
        **{"ns_coefficients": (a, b, c), "ns_steps": steps, "ns_eps": eps, "lr_scale": lr_scale},
    )
    buffer = 0
    for gradient in gradients:
        buffer = mu * buffer + gradient
        update = gradient + mu * buffer if nesterov else buffer
        left, values, right = torch.linalg.svd(update / (update.norm() + eps), full_matrices=False)
        for _ in range(steps):
            values = a * values + b * values**3 + c * values**5
        theta = theta - lr * decay * theta
        theta = theta - lr * ADJUST_LR[lr_scale](*shape) * (left * values) @ right
    torch.testing.assert_close(result, theta, rtol=0, atol=1e-12)


def test_the_defaults_are_pytorchs_but_for_the_rate_and_its_scale():
    theirs = torch.optim.Muon([nn.Parameter(torch.ones(2, 2))]).defaults
    shared = {name: theirs[name] for name in ("weight_decay", "momentum", "nesterov", "ns_steps")}
    spelled_out = run(**shared, ns_coefficients=theirs["ns_coefficients"], ns_eps=theirs["eps"])
    assert torch.equal(run()[2], spelled_out[2])


@pytest.mark.parametrize("shape", [(), (1,)])
def test_the_rate_may_be_a_tensor(shape):
    assert torch.equal(run(lr=torch.full(shape, 0.125))[2], run(lr=0.125)[2])


def test_nesterov_has_no_effect_without_momentum():
    assert torch.equal(run(momentum=0, nesterov=True)[2], run(momentum=0, nesterov=False)[2])


@pytest.mark.parametrize(
    "options",
    [
        {"lr": -1.0},
        {"lr": torch.ones(2)},
        {"momentum": -0.1},
        {"weight_decay": -0.1},
        {"lr_scale": "unknown"},
        {"ns_coefficients": (1.0, 2.0)},
    ],
)
def test_invalid_options_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        optimizer_of(nn.Parameter(torch.ones(2, 2)), **options)


@pytest.mark.parametrize(
    "weight", [torch.ones(4), torch.ones(2, 2, 2), torch.ones(2, 2, dtype=torch.complex64)]
)
def test_only_real_matrices_are_accepted(weight):
    with pytest.raises(ValueError, match="parameter 0"):
        optimizer_of(nn.Parameter(weight))


def test_named_parameters_closures_and_zero_grad():
    layer = nn.Linear(4, 4, bias=False)
    optimizer = MuonAdamW([{"params": layer.named_parameters(), "algorithm": "muon"}], lr=0.01)

    def closure():
        optimizer.zero_grad()
        loss = layer.weight.square().sum()
        loss.backward()
        return loss

    assert optimizer.step(closure) > closure()
    optimizer.zero_grad()
    assert layer.weight.grad is None
    checkpoint = optimizer.state_dict()
    assert checkpoint["param_groups"][0]["param_names"] == ["weight"]
    assert list(checkpoint["state"][0]) == ["momentum_buffer"]
