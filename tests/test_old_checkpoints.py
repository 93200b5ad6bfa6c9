"""What release 0.1.0 saved opens in what `from_model` now builds, and goes on as it would have."""

import copy
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from format_1_runs import (
    END,
    FOLDER,
    LAYOUTS,
    MODELS,
    SAVED_AT,
    SCHEDULES,
    build,
    needs_the_folders_pytorch,
    train,
)
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from muon_adamw import MuonAdamW, audit

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
HEADS = {"actor_critic": "actor.weight", "segmenter": "2.weight"}


def saved_run(name, schedule="trainer"):
    return torch.load(FOLDER / f"{name}.pt", weights_only=True)[schedule]


def assert_ends_as_saved(parts, run, start=SAVED_AT):
    train(*parts, range(start, END))
    # A step moves a weight by about 1e-3. Float32 products round differently from CPU to CPU.
    torch.testing.assert_close(parts[0].state_dict(), run["end"], rtol=0, atol=2e-6)


def algorithm_of(name, optimizer):
    return next(g["algorithm"] for g in optimizer.param_groups if name in g["param_names"])


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("name", MODELS)
def test_a_run_goes_on_and_can_be_saved_and_resumed_again(name, schedule, caplog):
    run = saved_run(name, schedule)
    model, optimizer, scheduler = parts = build(name, schedule)
    for part, key in zip(parts, ("model", "optimizer", "scheduler"), strict=True):
        part.load_state_dict(run[key])
    assert (f"{HEADS.get(name)!r}: muon_decay" in caplog.text) == (name in HEADS)
    assert len({group["name"] for group in optimizer.param_groups}) == len(optimizer.param_groups)
    assert audit(model, optimizer) == []
    train(model, optimizer, scheduler, [SAVED_AT])

    again = build(name, schedule)
    for fresh, part in zip(again, parts, strict=True):
        fresh.load_state_dict(copy.deepcopy(part.state_dict()))
    assert_ends_as_saved(again, run, SAVED_AT + 1)


@pytest.mark.parametrize("schedule", ["one_cycle", "cyclic", "sequential", "timm"])
@pytest.mark.parametrize("name", HEADS)
def test_the_scheduler_may_be_loaded_first(name, schedule):
    run, parts = saved_run(name, schedule), build(name, schedule)
    for at, key in (2, "scheduler"), (1, "optimizer"), (0, "model"):
        parts[at].load_state_dict(run[key])
    assert_ends_as_saved(parts, run)


@pytest.mark.parametrize("name", HEADS)
def test_reroute_moves_a_resumed_run_to_todays_routing(name):
    run = saved_run(name)
    model, optimizer, scheduler = build(name, "trainer")
    optimizer.load_state_dict(run["optimizer"])
    scheduler.load_state_dict(run["scheduler"])
    assert algorithm_of(HEADS[name], optimizer) == "muon"
    optimizer.reroute(model)
    train(model, optimizer, scheduler, [SAVED_AT])
    assert algorithm_of(HEADS[name], optimizer) == "adamw"
    for group in optimizer.param_groups:
        base = 0.02 if group["algorithm"] == "muon" else 0.003
        assert group["lr"] == pytest.approx(base * (10 - SAVED_AT - 1) / 8)
    build(name, "trainer")[1].load_state_dict(optimizer.state_dict())


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", MODELS)
@needs_the_folders_pytorch
def test_a_distributed_checkpoint_folder_opens(name, layout):
    run, folder = saved_run(name), FOLDER / f"{name}-{layout}"
    model, optimizer, scheduler = parts = build(name, "trainer")
    dcp.load({"model": model.state_dict()}, checkpoint_id=folder)
    optimizer.load_distributed_checkpoint(model, folder)
    scheduler.load_state_dict(run["scheduler"])
    assert_ends_as_saved(parts, run)


@pytest.mark.parametrize("name", MODELS)
@needs_the_folders_pytorch
def test_that_librarys_own_functions_open_a_folder_once_the_routing_is_the_same(name):
    run, folder = saved_run(name), FOLDER / f"{name}-nested"
    model, optimizer, scheduler = parts = build(name, "trainer")
    if name in HEADS:
        optimizer.load_distributed_checkpoint(model, folder)
    weights, state = get_state_dict(model, optimizer)
    dcp.load(loaded := {"model": weights, "optimizer": state}, checkpoint_id=folder)
    set_state_dict(
        model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
    )
    scheduler.load_state_dict(run["scheduler"])
    assert_ends_as_saved(parts, run)


@needs_the_folders_pytorch
def test_a_wrong_key_names_the_right_one():
    model, optimizer, _ = build("segmenter", "trainer")
    with pytest.raises(ValueError, match=r"key='optim'.*\['optimizer'\]"):
        optimizer.load_distributed_checkpoint(model, FOLDER / "segmenter-nested", "optim")


def set_in_groups(**entries):
    return lambda saved: [group.update(entries) for group in saved["param_groups"]]


@pytest.mark.parametrize(
    ("options", "damage", "message"),
    [
        ({"overrides": {"0.bias": "exclude"}}, None, "checkpoint has '0.bias', which the optim"),
        ({"overrides": {"1.weight": "adamw"}}, None, "an override puts it on adamw"),
        ({"ns_backend": "torch"}, None, "keep_execution_options"),
        ({}, lambda saved: saved["state"][0].update(momentum_buffer=torch.ones(2)), "shape"),
        ({}, set_in_groups(routing_version=99), "4 parameter groups and this optimizer has 3"),
    ],
)
def test_every_other_mismatch_is_an_error_that_changes_nothing(options, damage, message):
    saved = saved_run("segmenter")["optimizer"]
    _, optimizer, scheduler = build("segmenter", "trainer", **options)
    before = copy.deepcopy([optimizer.state_dict(), scheduler.base_lrs])
    if damage:
        damage(saved)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    assert [optimizer.state_dict(), scheduler.base_lrs] == before


def test_a_checkpoint_of_todays_rules_never_brings_its_own_routing():
    saved = build("segmenter", "trainer", overrides={"2.weight": "muon"})[1].state_dict()
    with pytest.raises(ValueError, match="4 parameter groups"):
        build("segmenter", "trainer")[1].load_state_dict(saved)


def test_the_scale_in_a_checkpoint_of_zero_redundancy_optimizer_unpickles():
    as_saved = b"\x80\x02cmuon_adamw._groups\nScaleName\nX\x04\x00\x00\x00none\x85\x81."
    assert pickle.loads(as_saved) == "none"


def test_an_old_group_follows_the_schedule_of_its_own_side():
    model = torch.nn.ModuleDict({"head": torch.nn.Linear(8, 3), "body": torch.nn.Linear(8, 8)})
    as_it_was = {"head.weight": "muon", "body.weight": "adamw"}
    saved = MuonAdamW.from_model(model, overrides=as_it_was)
    optimizer = MuonAdamW.from_model(model)
    assert algorithm_of("body.weight", optimizer) == "muon"
    for each in (saved, optimizer):
        factors = [{"muon": 1.0, "adamw": 0.5}[group["algorithm"]] for group in each.param_groups]
        scheduler = torch.optim.lr_scheduler.LambdaLR(each, [lambda _, f=f: f for f in factors])
    set_in_groups(routing_version=1)(checkpoint := saved.state_dict())
    optimizer.load_state_dict(checkpoint)
    train(model, optimizer, scheduler, [0])
    assert algorithm_of("body.weight", optimizer) == "adamw"
    assert [group["lr"] for group in optimizer.param_groups] == [3e-4, 1.5e-4, 1.5e-4]
