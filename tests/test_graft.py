"""`lr_scale="graft_adamw"` against its formulas, and against what AdamW does."""

import pytest
import reference
import torch
from runs import assert_same, hybrid, muon, parameter, params_of, snapshot, train

from muon_adamw import AutoMuonAdamW, MuonAdamW

GRAFT = {"lr_scale": "graft_adamw", "betas": (0.9, 0.999), "momentum": 0.9, "lr": 0.01}


def follow(gradients, dtype=torch.float64, changes=None, **options):
    """Our updates and those of the formulas, step by step."""
    options = GRAFT | {"ns_dtype": dtype, "weight_decay": 0.0} | options
    weight = torch.nn.Parameter(torch.zeros_like(gradients[0], dtype=dtype))
    optimizer, formulas = MuonAdamW([muon(weight)], **options), reference.Muon(weight, **options)
    for step, gradient in enumerate(gradients):
        for settings in (optimizer.param_groups[0], formulas.options):
            settings.update((changes or {}).get(step, {}))
        weight.data.fill_(0.01 * bool(options["weight_decay"]))
        formulas.weight = weight.detach().cpu().double().clone()
        weight.grad = gradient.to(dtype)
        optimizer.step()
        formulas.step(weight.grad)
        yield weight.detach().cpu().double(), formulas.weight


@pytest.mark.parametrize("name", ["auto", "torch", "plain"])
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((12, 20), {}),
        ((20, 12), {"nesterov": False, "maximize": True, "eps": 0.1}),
        ((12, 20), {"betas": (0.9, 0.5)}),  # β₂ is below μ², so the floor holds.
        ((12, 20), {"betas": (0.0, 0.0), "momentum": 0.0}),
        ((24, 5), {"muon_shape": (2, 12, 5), "muon_split_sizes": (7, 5), "normuon_beta2": 0.9}),
        ((12, 7), {"muon_split_sizes": (1, 2), "muon_interleaved": True}),
        ((5, 12), {"muon_transposed": True, "muon_shape": (3, 4, 5)}),
        ((12, 20), {"cautious_decay": True, "weight_decay": 0.5}),
    ],
    ids=str,
)
def test_it_follows_the_formulas_through_a_spike(device, name, shape, options):
    uneven = torch.logspace(-2, 1, shape[0])[:, None]
    gradients = [size * uneven * torch.randn(shape) for size in (1, 1, 1e4, 1, 0, 1)]
    for ours, expected in follow(gradients, ns_backend=name, **options):
        torch.testing.assert_close(ours, expected, rtol=0, atol=1e-11)


@pytest.mark.parametrize("size", [1e-30, 1e-9, 1.0, 3e18])
def test_no_size_of_gradient_overflows_or_underflows(backend, size):
    gradients = [size * torch.randn(40, 96).clamp(-4, 4) for _ in range(3)]
    for ours, expected in follow(gradients, torch.float32, ns_backend=backend):
        assert reference.error(ours, expected) < 1e-4


def test_the_default_precision_stays_close(route):
    gradients = [torch.randn(48, 128) for _ in range(3)]
    options = {"ns_backend": route.backend, "ns_dtype": torch.bfloat16}
    for ours, expected in follow([g.to(route.device) for g in gradients], torch.float32, **options):
        assert reference.error(ours, expected) < 0.02


def test_the_iteration_may_be_wider_than_the_weight(backend):
    gradients = [torch.randn(8, 16) for _ in range(3)]
    for ours, theirs in follow(
        gradients, torch.float32, ns_backend=backend, ns_dtype=torch.float64
    ):
        assert reference.error(ours, theirs) < 1e-5


def test_it_can_be_turned_on_and_off_in_mid_run(backend):
    fixed = {"lr_scale": "match_rms_adamw"}
    changes = {0: fixed, 3: GRAFT, 5: fixed, 6: GRAFT}
    gradients = [torch.randn(8, 16) for _ in range(8)]
    for ours, expected in follow(gradients, changes=changes, ns_backend=backend):
        torch.testing.assert_close(ours, expected, rtol=0, atol=1e-11)


def descents_against_adamw(backend, gradients, **options):
    """At each step, our first-order descent along that step's gradient as a share of AdamW's."""
    ours, theirs = (torch.nn.Parameter(torch.zeros_like(gradients[0])) for _ in range(2))
    optimizers = (
        MuonAdamW([muon(ours)], ns_backend=backend, **GRAFT, **options),
        torch.optim.AdamW([theirs], GRAFT["lr"]),
    )
    shares = []
    for gradient in gradients:
        for weight, optimizer in zip((ours, theirs), optimizers, strict=True):
            weight.data.zero_()
            weight.grad = gradient
            optimizer.step()
        shares.append(float((ours.detach() * gradient).sum() / (theirs.detach() * gradient).sum()))
    return shares


def test_a_steady_gradient_descends_as_far_as_under_adamw(backend):
    shares = descents_against_adamw(backend, [0.03 * torch.randn(16, 32).sign()] * 6)
    # One gradient cannot be told from noise.
    assert shares == pytest.approx([1.1**-3] + [1] * 5, rel=1e-3)


def test_gradients_that_cancel_descend_half_as_far_as_under_adamw(backend):
    gradient = 0.03 * torch.randn(16, 32).sign()
    shares = descents_against_adamw(backend, [gradient, -gradient] * 20, nesterov=False)
    assert shares[-2:] == pytest.approx([0.5] * 2, rel=1e-3)


def sizes(backend, gradients, **options):
    """The spectral norm of each update, in units of the learning rate."""
    updates = (ours for ours, _ in follow(gradients, ns_backend=backend, **options))
    return [float(torch.linalg.matrix_norm(update, 2)) / GRAFT["lr"] for update in updates]


def test_the_first_step_on_a_gradient_of_rank_one_is_limited(backend):
    gradient = torch.randn(32, 1) * torch.randn(1, 64)
    gain = float(torch.linalg.matrix_norm(reference.by_svd(gradient.cpu().double()), 2))
    assert sizes(backend, [gradient]) == pytest.approx([3.33 * 8 * gain], rel=1e-3)


def test_a_direction_that_blows_up_does_not_lengthen_the_step(backend):
    unstable = torch.randn(32, 1) * torch.randn(1, 64)
    growing = [torch.randn(32, 64) + (-2) ** step * unstable for step in range(8)]
    found = sizes(backend, [torch.randn(32, 64) for _ in range(80)] + growing)
    assert max(found[80:]) < 1.5 * max(found[70:80])


def test_an_expert_wakes_with_steps_as_long_as_before(backend):
    gradient = torch.randn(16, 32)
    busy = [gradient + torch.randn(16, 32) for _ in range(60)]
    found = sizes(backend, busy + [0 * gradient] * 100 + busy[:20])
    assert found[159] < 1e-3 * found[59]
    assert found[-1] > 0.8 * found[59]


def test_a_run_at_a_constant_rate_without_clipping_has_no_large_spike():
    """A small regression, at a rate that is near the highest that AdamW bears."""

    def late_losses(optimizer_class, seed):
        torch.manual_seed(seed)
        layers = [torch.nn.Linear(size, 48) for size in (8, 48, 48)]
        hidden = [each for layer in layers for each in (layer, torch.nn.ReLU())]
        model = torch.nn.Sequential(*hidden, torch.nn.Linear(48, 1))
        optimizer, losses = optimizer_class(model.parameters(), lr=0.02), []
        for inputs in torch.randn(600, 64, 8):
            targets = inputs[:, :1] + inputs[:, 1:2].sin() * inputs[:, 2:3] / 4
            optimizer.zero_grad()
            (loss := torch.nn.functional.mse_loss(model(inputs), targets)).backward()
            optimizer.step()
            losses.append(loss.item())
        return losses[200:]

    ours, theirs = (
        max(max(late_losses(each, seed)) for seed in range(3))
        for each in (AutoMuonAdamW, torch.optim.AdamW)
    )
    assert ours < 3 * theirs


def test_an_idle_expert_comes_to_rest_and_wakes_with_a_bounded_step(backend):
    weight = parameter(4, 6)
    optimizer = train(MuonAdamW([muon(weight)], ns_backend=backend, weight_decay=0, **GRAFT), [0])
    weight.grad = torch.zeros_like(weight)
    for step in range(5000):
        if step == 300:
            resting = weight.detach().clone()
        optimizer.step()
    assert torch.equal(weight, resting)
    train(optimizer, [1])
    assert 0 < (weight - resting).square().mean().sqrt() < 2 * GRAFT["lr"]


def test_a_gradient_whose_square_overflows_skips_the_step(backend):
    optimizer = train(hybrid(ns_backend=backend, **GRAFT), [0])
    before = snapshot(optimizer)
    params_of(optimizer)[0].grad[0, 0] = 1e20
    with pytest.warns(RuntimeWarning, match="'wide'"):
        optimizer.step()
    assert_same(snapshot(optimizer), before)
