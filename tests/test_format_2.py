"""Checkpoints of format 2 open whole, and go on as they would have."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from format_1_runs import needs_the_folders_pytorch
from format_2_runs import END, FOLDER, RUNS, SAVED_AT, build, precise_weights, train
from stored import distance, weight
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


FLATTENED = StateDictOptions(flatten_optimizer_state_dict=True)


def saved_run(kind, dtype):
    return torch.load(FOLDER / f"{kind}-{dtype}.pt", weights_only=True)


def assert_ends_as_saved(model, optimizer, run):
    model.load_state_dict(run["model"])
    train(model, optimizer, range(SAVED_AT, END))
    # A bfloat16 unit of these weights is up to 4e-3.
    torch.testing.assert_close(precise_weights(model, optimizer), run["end"], rtol=0, atol=5e-7)


@pytest.mark.parametrize(("kind", "dtype"), RUNS)
def test_default_options_keep_all_that_was_saved(kind, dtype):
    run, (_, optimizer) = saved_run(kind, dtype), build(kind, dtype)
    optimizer.load_state_dict(run["optimizer"])
    torch.testing.assert_close(
        optimizer.state_dict()["state"], run["optimizer"]["state"], rtol=0, atol=0
    )
    again_model, again = build(kind, dtype)
    again.load_state_dict(optimizer.state_dict())
    assert_ends_as_saved(again_model, again, run)


@needs_the_folders_pytorch
def test_a_folder_opens_whole():
    model, optimizer = build("auto", "bfloat16")
    optimizer.load_distributed_checkpoint(model, FOLDER / "auto-bfloat16")
    assert_ends_as_saved(model, optimizer, saved_run("auto", "bfloat16"))


def save_flattened(model, optimizer, saved, folder):
    """Lays a `state_dict` out as `flatten_optimizer_state_dict` does."""
    names, flat = {p: name for name, p in model.named_parameters()}, {}
    for live, group in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        for p, key in zip(live["params"], group.pop("params"), strict=True):
            flat |= {f"param_groups.{names[p]}.{k}": v for k, v in group.items()}
            flat |= {f"state.{names[p]}.{k}": v for k, v in saved["state"][key].items()}
    dcp.save({"optimizer": flat}, checkpoint_id=folder)


def load_flattened(model, optimizer, folder):
    state = get_optimizer_state_dict(model, optimizer, options=FLATTENED)
    dcp.load({"optimizer": state}, checkpoint_id=folder)
    set_optimizer_state_dict(model, optimizer, state, options=FLATTENED)


@pytest.mark.parametrize(("kind", "dtype"), RUNS)
def test_a_flattened_folder_opens_with_pytorchs_own_functions(kind, dtype, tmp_path):
    run, (model, optimizer) = saved_run(kind, dtype), build(kind, dtype)
    save_flattened(model, optimizer, run["optimizer"], tmp_path)
    if (kind, dtype) == ("auto", "bfloat16"):  # Its default storage has other entries.
        optimizer.load_distributed_checkpoint(model, tmp_path)
    load_flattened(model, optimizer, tmp_path)
    assert_ends_as_saved(model, optimizer, run)


@pytest.mark.parametrize(
    "load", [load_flattened, lambda m, o, f: o.load_distributed_checkpoint(m, f)]
)
def test_a_flattened_folder_keeps_the_options_that_format_2_lacked(load, tmp_path):
    model, optimizer = build("auto", "float32", ns_method="halley")
    train(model, optimizer, range(1))
    state = get_optimizer_state_dict(model, optimizer, options=FLATTENED)
    dcp.save({"optimizer": state}, checkpoint_id=tmp_path)
    model, optimizer = build("auto", "float32")
    load(model, optimizer, tmp_path)
    (group,) = optimizer.param_groups
    assert (group["ns_method"], group["capturable"]) == ("halley", False)


def test_a_storage_that_was_asked_for_is_kept():
    run = saved_run("auto", "bfloat16")
    model, optimizer = build("auto", "bfloat16", state_dtype=torch.int8, master_weights="remainder")
    optimizer.load_state_dict(run["optimizer"])
    model.load_state_dict(run["model"])
    start = [weight(p, optimizer.state[p]) for p in model.parameters()]
    train(model, optimizer, range(SAVED_AT, END))
    assert {group.state_dtype for group in optimizer.report().groups} == {torch.int8}
    for p, before, end in zip(model.parameters(), start, run["end"], strict=True):
        assert distance(weight(p, optimizer.state[p]) - before, end - before) < 0.05
