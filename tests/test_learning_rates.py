"""Learning rates and momentum mean what the user set, under every scheduler."""

import copy

import pytest
import timm
import torch
from lightning.pytorch.tuner.lr_finder import _ExponentialLR
from runs import assert_same, hybrid, muon, parameter, snapshot, train
from timm.optim import param_groups_layer_decay
from timm.scheduler import CosineLRScheduler
from torch import nn
from torch.optim import lr_scheduler as schedulers
from torch.optim.swa_utils import SWALR

from muon_adamw import MuonAdamW


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 2))


def rates(optimizer):
    return [float(group["lr"]) for group in optimizer.param_groups]


def advance(optimizer, scheduler, steps):
    for step in steps:
        train(optimizer, [step])
        takes_argument = isinstance(scheduler, schedulers.ReduceLROnPlateau | CosineLRScheduler)
        scheduler.step(*[step + 1] * takes_argument)


SCHEDULES = {
    "plateau": lambda o: schedulers.ReduceLROnPlateau(o, patience=0, min_lr=[0, 1e-3, 1e-4]),
    "by group": lambda o: schedulers.LambdaLR(o, [lambda t, n=n: n**t for n in (0.9, 0.5, 0.1)]),
    "exponential": lambda o: schedulers.ExponentialLR(o, 0.5),
    "one cycle": lambda o: schedulers.OneCycleLR(o, [0.1, 0.01, 0.001], total_steps=9),
    "timm": lambda o: CosineLRScheduler(o, 9, warmup_t=2),
}


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_tensor_is_scheduled_like_a_number(schedule):
    def history(lr):
        optimizer = MuonAdamW.from_model(network(), lr)
        scheduler = SCHEDULES[schedule](optimizer)
        return [advance(optimizer, scheduler, [step]) or rates(optimizer) for step in range(4)]

    torch.testing.assert_close(history(torch.tensor(0.01)), history(0.01), rtol=1e-5, atol=0)


def test_one_plateau_cuts_a_tensor_tenfold_and_the_users_tensor_shows_it():
    optimizer = MuonAdamW.from_model(network(), lr := torch.tensor(1e-2))
    advance(optimizer, schedulers.ReduceLROnPlateau(optimizer, patience=0), range(2))
    assert [*rates(optimizer), float(lr)] == pytest.approx([1e-3] * 4)


def reloaded(model, optimizer, lr):
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    return optimizer, lr


def extended(model, optimizer, lr):
    optimizer.add_param_group(muon(parameter(2, 2)))
    model.append(nn.GRU(2, 2))
    optimizer.reroute(model)
    return optimizer, lr


@pytest.mark.parametrize("write", [lambda lr: lr.fill_(0.5), lambda lr: lr.data.fill_(0.5)])
@pytest.mark.parametrize(
    "change", [lambda _, *rest: rest, lambda _, *rest: copy.deepcopy(rest), reloaded, extended]
)
def test_a_write_to_the_users_tensor_reaches_every_group(change, write):
    optimizer = MuonAdamW.from_model(model := network(), lr := torch.tensor(0.02))
    advance(optimizer, schedulers.ExponentialLR(optimizer, 0.5), [0])
    optimizer, lr = change(model, optimizer, lr)
    assert set(rates(optimizer)) == {float(torch.tensor(0.01))}
    write(lr)
    assert set(rates(optimizer)) == {0.5}
    advance(optimizer, schedulers.ReduceLROnPlateau(optimizer, patience=0, factor=0.5), range(2))
    assert set(rates(optimizer)) == {0.25}


def test_a_compiled_step_and_schedule_follow_a_tensor():
    optimizer, eager = (MuonAdamW.from_model(network(), torch.tensor(0.02)) for _ in range(2))
    scheduler = schedulers.ExponentialLR(optimizer, 0.5)
    step = torch.compile(lambda: (optimizer.step(), scheduler.step()), backend="eager")
    for seed in range(3):
        advance(eager, schedulers.ExponentialLR(eager, 0.5), [seed])
        for ours, theirs in zip(optimizer.param_groups, eager.param_groups, strict=True):
            for p, other in zip(ours["params"], theirs["params"], strict=True):
                p.grad = other.grad
        step()
    assert rates(optimizer) == rates(eager) == pytest.approx([0.0025] * 3)
    assert_same(snapshot(optimizer), snapshot(eager))


class ByHand:
    def __init__(self, optimizer, peak):
        self.groups, self.peak, self.count = optimizer.param_groups, peak, 0
        self.step()

    def step(self):
        self.count += 1
        for group in self.groups:
            group["lr"] = self.peak * self.count / 30


LEVELLING = {
    "one cycle": lambda o: schedulers.OneCycleLR(o, 0.02, total_steps=100),
    "low cycle": lambda o: schedulers.OneCycleLR(o, 3e-4, total_steps=100),
    "cyclic": lambda o: schedulers.CyclicLR(o, 1e-5, 0.02),
    "cyclic peak": lambda o: schedulers.CyclicLR(o, rates(o), 0.05),
    "averaging": lambda o: SWALR(o, 0.01),
    "floor": lambda o: schedulers.CosineAnnealingLR(o, 100, eta_min=2e-3),
    "timm's floor": lambda o: CosineLRScheduler(o, 100, lr_min=2e-3),
    "by hand": lambda o: ByHand(o, 0.02),
}


@pytest.mark.parametrize("asked", [{"adamw_lr": 3e-4}, {"overrides": {"0.*": {"lr": 3e-4}}}])
@pytest.mark.parametrize("schedule", LEVELLING)
def test_a_schedule_that_levels_two_rates_is_refused_before_it_does_harm(schedule, asked):
    optimizer = MuonAdamW.from_model(network(), 0.02, **asked)
    scheduler = LEVELLING[schedule](optimizer)
    with pytest.raises(ValueError, match=r"0\.02 for group.*0\.0003 for group.*param_groups"):
        advance(optimizer, scheduler, range(2))
    assert optimizer.report().groups[0].steps == (schedule == "by hand")
    one_rate = MuonAdamW.from_model(network(), 0.02)
    advance(one_rate, LEVELLING[schedule](one_rate), range(3))


@pytest.mark.parametrize(
    "schedule",
    [
        lambda o: schedulers.OneCycleLR(o, rates(o), total_steps=12),
        lambda o: schedulers.CosineAnnealingLR(o, 4, eta_min=1e-5),
        lambda o: schedulers.ReduceLROnPlateau(o, patience=0, min_lr=1e-4),
        lambda o: SWALR(o, 1e-4, anneal_epochs=3),
        lambda o: _ExponentialLR(o, end_lr=1, num_iter=5),
        lambda o: CosineLRScheduler(o, 5, lr_min=1e-5, warmup_t=2, warmup_lr_init=1e-6),
    ],
)
def test_schedules_may_meet_at_a_small_rate_and_a_finder_may_sweep(schedule):
    optimizer = MuonAdamW.from_model(network(), 0.02, adamw_lr=3e-4)
    advance(train(optimizer, [0]), schedule(optimizer), range(10))
    assert optimizer.report().groups[0].steps == 11


@pytest.mark.parametrize("is_resumed", [False, True])
def test_a_schedule_that_levels_the_rates_later_in_a_run_is_refused_too(is_resumed):
    optimizer = MuonAdamW.from_model(network(), 0.02, adamw_lr=3e-4)
    advance(optimizer, schedulers.ConstantLR(optimizer, 1.0), range(2))
    if is_resumed:
        optimizer.load_state_dict(optimizer.state_dict())
    with pytest.raises(ValueError, match="gives both"):
        advance(optimizer, schedulers.CyclicLR(optimizer, 1e-4, 0.02, 10), range(10))


@pytest.mark.parametrize("is_resumed", [False, True])
def test_a_momentum_that_the_user_sets_counts_under_a_cycle(is_resumed):
    cycled, by_hand = hybrid(), hybrid()
    cycle = schedulers.OneCycleLR(cycled, 0.02, total_steps=10)
    for step in range(6):
        if is_resumed:
            cycled.load_state_dict(copy.deepcopy(cycled.state_dict()))
        if step >= 3:
            cycled.param_groups[0]["momentum"] = 0.5
        for source, target in zip(cycled.param_groups, by_hand.param_groups, strict=True):
            mu = 0.5 if step >= 3 else source["betas"][0]
            target.update(lr=source["lr"], betas=source["betas"], momentum=mu)
        advance(cycled, cycle, [step])
        train(by_hand, [step])
    assert_same(snapshot(cycled), snapshot(by_hand))


def test_timms_layer_decay_scales_each_groups_rate_and_our_scale_still_counts():
    def vit_groups():
        torch.manual_seed(0)
        model = timm.create_model("test_vit", embed_dim=16, num_heads=2, depth=2, num_classes=3)
        groups = param_groups_layer_decay(model, layer_decay=0.5)
        is_hidden = [all(p.ndim == 2 for p in group["params"]) for group in groups]
        assert any(is_hidden)
        return [
            g | {"algorithm": "muon" if h else "adamw"}
            for g, h in zip(groups, is_hidden, strict=True)
        ]

    scheduled = MuonAdamW(vit_groups(), lr=0.01, lr_scale="original")
    CosineLRScheduler(scheduled, 10)
    groups = vit_groups()
    for group in groups:
        group["lr"] = 0.01 * group.pop("lr_scale")
    assert len({group["lr"] for group in groups}) > 2
    by_hand = MuonAdamW(groups)
    for group in by_hand.param_groups:
        group["lr_scale"] = "original"
    assert_same(snapshot(train(scheduled, [0])), snapshot(train(by_hand, [0])))
    assert {group["muon_lr_scale"] for group in by_hand.param_groups} == {"original"}
    CosineLRScheduler(by_hand, 10).step(1)


def test_a_layer_that_joins_later_gets_its_own_layer_decay():
    model = network()
    model[0].requires_grad_(False)
    overrides = {"0.*": {"lr_scale": 0.25}, "1.*": {"lr_scale": 0.5}}
    optimizer = MuonAdamW.from_model(model, 0.01, overrides=overrides)
    scheduler = CosineLRScheduler(optimizer, 10)
    model.requires_grad_(True)
    optimizer.reroute(model)
    expected = [0.01 * group.get("lr_scale", 1) for group in optimizer.param_groups]
    assert rates(optimizer) == pytest.approx(expected)
    scheduler.step(5)
    assert rates(optimizer) == pytest.approx([rate / 2 for rate in expected])
