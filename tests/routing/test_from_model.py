"""`from_model`, `audit` and `reroute`."""

import copy
import gc
import io
import weakref

import pytest
import torch
from timm.scheduler import CosineLRScheduler
from torch import nn
from torch.optim import lr_scheduler

from muon_adamw import MuonAdamW, RoutingError, audit, route


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(10, 4)
        self.first = nn.Linear(4, 4)
        self.gru = nn.GRU(4, 4)
        self.head = nn.Linear(4, 10)

    def forward(self, tokens):
        return self.head(self.gru(self.first(self.embed(tokens)))[0])


def train(model, optimizer):
    optimizer.zero_grad()
    model(torch.arange(10)).square().mean().backward()
    optimizer.step()


def group_of(optimizer, parameter):
    return next(g for g in optimizer.param_groups if any(p is parameter for p in g["params"]))


def test_rates_and_decay_reach_the_right_groups():
    model = Net()
    overrides = {"head.weight": {"lr": 0.5}}
    optimizer = MuonAdamW.from_model(
        model, lr=0.02, adamw_lr=0.001, weight_decay=0.01, overrides=overrides
    )
    before = copy.deepcopy(model)
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    for name, rate in {
        "first.weight": 0.02,
        "embed.weight": 0.001,
        "head.weight": 0.5,
        "first.bias": 0,
    }.items():
        expected = before.get_parameter(name) * (1 - 0.01 * rate)
        torch.testing.assert_close(model.get_parameter(name), expected, rtol=2e-7, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_gets_master_weights(dtype):
    model = Net().to(dtype)
    optimizer = MuonAdamW.from_model(model)
    train(model, optimizer)
    assert {optimizer.state[p]["master_weight"].dtype for p in model.parameters()} == {
        torch.float32
    }
    with pytest.raises(ValueError, match="master_weights=True"):
        MuonAdamW.from_model(model, master_weights=False)


def test_weights_mapped_from_a_file_at_odd_addresses_train():
    model, twin = Net(), Net()
    for parameter in model.parameters():
        file = bytearray(b"?" + parameter.detach().numpy().tobytes())
        parameter.data = torch.frombuffer(file, dtype=torch.float32, offset=1).view_as(parameter)
    for each in (model, twin):
        train(each, MuonAdamW.from_model(each))
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)


def test_large_unknown_matrices_bring_a_warning_with_the_override():
    model = Net()
    model.mystery = nn.Parameter(torch.ones(8, 8))
    with pytest.warns(UserWarning, match='overrides={"mystery": "muon"}') as caught:
        MuonAdamW.from_model(model)
    assert caught[0].filename == __file__


def test_geometry_for_the_whole_model_is_refused():
    with pytest.raises(TypeError, match="overrides="):
        MuonAdamW.from_model(Net(), muon_transposed=True)


def test_a_checkpoint_moves_between_wrapped_and_bare_models():
    model, other = Net(), Net()
    optimizer = MuonAdamW.from_model(torch.compile(nn.DataParallel(model), backend="eager"))
    train(model, optimizer)
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    other.load_state_dict(model.state_dict())
    resumed = MuonAdamW.from_model(other)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert audit(other, resumed) == []
    train(model, optimizer)
    train(other, resumed)
    torch.testing.assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_routing_does_not_keep_a_deleted_model_alive():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))
    weight = weakref.ref(model[0].weight)
    gc.disable()
    try:
        route(model)
        assert not gc.isenabled()
        del model
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_the_audit_lists_every_fault_of_any_optimizer():
    model = Net()
    optimizer = torch.optim.SGD([*model.parameters(), model.first.bias])
    model.head = nn.Linear(4, 3, bias=False)
    with pytest.raises(RoutingError) as caught:
        audit(model, optimizer)
    missing, doubled, stale = str(caught.value).splitlines()
    assert "missing from the optimizer: 'head.weight'" in missing
    assert "'first.bias' (groups [0, 0])" in doubled
    assert "no longer in the model: group 0, parameter 7, group 0, parameter 8" in stale


def test_the_audit_notes_frozen_parameters_and_an_idle_muon_side():
    model = Net()
    model.first.requires_grad_(False)
    model.gru.requires_grad_(False)
    frozen, idle = audit(model, MuonAdamW.from_model(model))
    assert frozen.startswith("6 frozen, 0 of them in the optimizer: 'first.weight'")
    assert "Muon side got nothing" in idle


def tie(model):
    model.head.weight = model.embed.weight


def untie(model):
    model.head.weight = nn.Parameter(model.embed.weight.detach().clone())


def rename(model):
    model.first = nn.Sequential(model.first)


@pytest.mark.parametrize(("before", "change"), [(untie, tie), (tie, untie), (untie, rename)])
@pytest.mark.parametrize(
    "build", [MuonAdamW.from_model, lambda m: MuonAdamW(route(m).param_groups)]
)
@pytest.mark.filterwarnings("ignore:reroute drops 1 parameters")
def test_a_change_after_routing_fails_the_audit_until_reroute(before, change, build):
    model = Net()
    before(model)
    optimizer = build(model)
    train(model, optimizer)
    momentum = optimizer.state[model.gru.weight_hh_l0]["momentum_buffer"]
    change(model)
    with pytest.raises(RoutingError, match=r"since routing.*optimizer\.reroute\(model\)"):
        audit(model, optimizer)
    optimizer.reroute(model)
    assert audit(model, optimizer) == []
    assert optimizer.state[model.gru.weight_hh_l0]["momentum_buffer"] is momentum
    train(model, optimizer)
    assert len(optimizer.state_dict()["state"]) == len(list(model.parameters()))


def rates(optimizer):
    return [group["lr"] for group in optimizer.param_groups]


SCHEDULES = {
    "lambda": lambda o: lr_scheduler.LambdaLR(o, lambda step: 1 / (1 + step)),
    "cosine": lambda o: lr_scheduler.CosineAnnealingLR(o, 10),
    "one cycle": lambda o: lr_scheduler.OneCycleLR(o, rates(o), total_steps=10),
    "cyclic": lambda o: lr_scheduler.CyclicLR(o, rates(o), [3 * rate for rate in rates(o)], 4),
    "sequential": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o, 0.1, total_iters=4), lr_scheduler.CosineAnnealingLR(o, 6)], [4]
    ),
    "timm": lambda o: CosineLRScheduler(o, 10, warmup_t=4),
}


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("unfreezes", [True, False])
def test_schedules_go_on_as_if_the_groups_had_always_been_there(schedule, unfreezes):
    def history(reroutes):
        model, seen = Net(), []
        hidden = nn.ModuleList([model.first, model.gru]).requires_grad_(unfreezes != reroutes)
        optimizer = MuonAdamW.from_model(model, lr=0.02, adamw_lr=0.001)
        scheduler = SCHEDULES[schedule](optimizer)
        for step in range(8):
            if step == 2 and reroutes:
                hidden.requires_grad_(unfreezes)
                optimizer.reroute(model)
            train(model, optimizer)
            scheduler.step(*[step + 1] * (schedule == "timm"))
            seen.append([x for g in optimizer.param_groups for x in (g["lr"], g["betas"][0])])
        return seen[2:]

    torch.testing.assert_close(history(True), history(False), rtol=1e-12, atol=0)


def test_after_reroute_a_checkpoint_fits_a_fresh_optimizer_and_copies_remember_the_request():
    model = Net()
    model.gru.requires_grad_(False)
    options = {"overrides": {"gru.weight_hh_l0": {"lr": 0.5}}, "adamw_lr": 0.25}
    model, optimizer = copy.deepcopy((model, MuonAdamW.from_model(model, **options)))
    train(model, optimizer)
    model.gru.requires_grad_(True)
    model.first.requires_grad_(False)
    optimizer.reroute(model)
    assert model.first.weight not in optimizer.state
    assert group_of(optimizer, model.gru.weight_hh_l0)["lr"] == pytest.approx(0.5)
    MuonAdamW.from_model(model, **options).load_state_dict(optimizer.state_dict())


def test_state_does_not_cross_sides():
    model = Net()
    optimizer = MuonAdamW.from_model(model)
    train(model, optimizer)
    optimizer.reroute(model, overrides={"first.weight": "adamw"})
    train(model, optimizer)
    assert set(optimizer.state[model.first.weight]) == {"step", "exp_avg", "exp_avg_sq"}


def test_reroute_leaves_the_users_own_groups_alone():
    model, temperature = Net(), nn.Parameter(torch.ones(()))
    model.gru.requires_grad_(False)
    optimizer = MuonAdamW.from_model(model)
    optimizer.add_param_group({"params": [temperature], "algorithm": "adamw", "lr": 0.5})
    model.gru.requires_grad_(True)
    optimizer.reroute(model)
    assert group_of(optimizer, temperature)["lr"] == 0.5

    by_hand = MuonAdamW([{"params": [model.head.weight], "algorithm": "muon", "lr": 0.02}])
    by_hand.reroute(model)
    assert audit(model, by_hand) == []
    assert group_of(by_hand, model.head.weight)["algorithm"] == "muon"
    assert group_of(by_hand, model.first.weight)["lr"] == 0.02
    assert group_of(by_hand, model.embed.weight)["lr"] == pytest.approx(3e-4)


def test_a_refused_reroute_changes_nothing():
    model = Net()
    optimizer = MuonAdamW.from_model(model)
    train(model, optimizer)
    before = copy.deepcopy(optimizer.state_dict())
    model.first.requires_grad_(False)
    with pytest.raises(ValueError, match="momentum=2"):
        optimizer.reroute(model, overrides={"gru.*": {"momentum": 2}})
    assert optimizer.state_dict()["param_groups"] == before["param_groups"]
    assert optimizer.state_dict()["state"].keys() == before["state"].keys()
