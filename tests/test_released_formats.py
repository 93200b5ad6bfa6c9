"""Checkpoints of formats 2 and 3 open whole, and their runs go on."""

import pytest
import reference
import torch
import torch.distributed.checkpoint as dcp
from format_1_runs import needs_the_folders_pytorch
from released_runs import END, OPTIONS, RUNS, SAVED_AT, build, folder, noise, precise_weights, train
from stored import distance, moment, weight
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


FLATTENED = StateDictOptions(flatten_optimizer_state_dict=True)
HIDDEN = 1  # The position of the matrix on Muon.


@pytest.fixture(params=[2, 3])
def version(request):
    return request.param


def saved_run(version, kind, dtype):
    """Its `end` is where that release went on to, or for a grafted matrix where the formulas do."""
    run = torch.load(folder(version) / f"{kind}-{dtype}.pt", weights_only=True)
    if "graft_statistics" in (state := run["optimizer"]["state"].get(HIDDEN, {})):
        settings = {"momentum": 0.9, "betas": (0.9, 0.999), "weight_decay": 0.01} | OPTIONS
        start = weight(run["model"]["1.weight"], state)
        formulas = reference.Muon(start, lr_scale="graft_adamw", **settings)
        formulas.momentum = moment(state, "momentum_buffer")
        v, t, usual = state["graft_statistics"][0].tolist()
        formulas.grafts[0] = v, int(t), usual
        for step in range(SAVED_AT, END):
            formulas.step(noise(start.shape, 100 * (step + 1) + HIDDEN))
        run["end"][HIDDEN] = formulas.weight.to(run["end"][HIDDEN].dtype)
    return run


def assert_ends_as_saved(model, optimizer, run):
    model.load_state_dict(run["model"])
    train(model, optimizer, range(SAVED_AT, END))
    found, expected = precise_weights(model, optimizer), list(run["end"])
    if "momentum_buffer_codes" in run["optimizer"]["state"][HIDDEN]:
        # The formulas do not round to 8 bits, so few of these bfloat16 weights may differ.
        assert (found.pop(HIDDEN) != expected.pop(HIDDEN)).float().mean() < 0.05
    # A bfloat16 unit of these weights is up to 4e-3.
    torch.testing.assert_close(found, expected, rtol=0, atol=5e-7)


@pytest.mark.parametrize(("kind", "dtype"), RUNS)
def test_default_options_keep_all_that_was_saved(version, kind, dtype):
    run, (_, optimizer) = saved_run(version, kind, dtype), build(kind, dtype)
    optimizer.load_state_dict(run["optimizer"])
    torch.testing.assert_close(
        optimizer.state_dict()["state"], run["optimizer"]["state"], rtol=0, atol=0
    )
    again_model, again = build(kind, dtype)
    again.load_state_dict(optimizer.state_dict())
    assert_ends_as_saved(again_model, again, run)


@needs_the_folders_pytorch
def test_a_folder_opens_whole(version):
    model, optimizer = build("auto", "bfloat16")
    optimizer.load_distributed_checkpoint(model, folder(version) / "auto-bfloat16")
    assert_ends_as_saved(model, optimizer, saved_run(version, "auto", "bfloat16"))


@needs_the_folders_pytorch
def test_a_folder_of_format_3_opens_with_pytorchs_own_functions():
    model, optimizer = build("auto", "bfloat16")
    state = get_optimizer_state_dict(model, optimizer)
    dcp.load({"optimizer": state}, checkpoint_id=folder(3) / "auto-bfloat16")
    set_optimizer_state_dict(model, optimizer, state)
    assert_ends_as_saved(model, optimizer, saved_run(3, "auto", "bfloat16"))


def test_a_matrix_that_had_taken_no_step_starts_as_a_new_one():
    run, (model, optimizer) = saved_run(3, "auto", "float32"), build("auto", "float32")
    for entry in run["optimizer"]["state"][HIDDEN].values():
        entry.zero_()  # As `torch.distributed.checkpoint` had it saved.
    optimizer.load_state_dict(run["optimizer"])
    new_model, new = build("auto", "float32")
    train(model, optimizer, range(2))
    train(new_model, new, range(2))
    assert torch.equal(model[1].weight, new_model[1].weight)


def save_flattened(model, optimizer, saved, path):
    """Lays a `state_dict` out as `flatten_optimizer_state_dict` does."""
    names, flat = {p: name for name, p in model.named_parameters()}, {}
    for live, group in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        for p, key in zip(live["params"], group.pop("params"), strict=True):
            flat |= {f"param_groups.{names[p]}.{k}": v for k, v in group.items()}
            flat |= {f"state.{names[p]}.{k}": v for k, v in saved["state"][key].items()}
    dcp.save({"optimizer": flat}, checkpoint_id=path)


def load_flattened(model, optimizer, path):
    state = get_optimizer_state_dict(model, optimizer, options=FLATTENED)
    dcp.load({"optimizer": state}, checkpoint_id=path)
    set_optimizer_state_dict(model, optimizer, state, options=FLATTENED)


@pytest.mark.parametrize(("kind", "dtype"), RUNS)
def test_a_flattened_folder_opens_with_pytorchs_own_functions(kind, dtype, tmp_path):
    run, (model, optimizer) = saved_run(2, kind, dtype), build(kind, dtype)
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
    run = saved_run(2, "auto", "bfloat16")
    model, optimizer = build("auto", "bfloat16", state_dtype=torch.int8, master_weights="remainder")
    optimizer.load_state_dict(run["optimizer"])
    model.load_state_dict(run["model"])
    start = [weight(p, optimizer.state[p]) for p in model.parameters()]
    train(model, optimizer, range(SAVED_AT, END))
    assert {group.state_dtype for group in optimizer.report().groups} == {torch.int8}
    for p, before, end in zip(model.parameters(), start, run["end"], strict=True):
        assert distance(weight(p, optimizer.state[p]) - before, end - before) < 0.05
