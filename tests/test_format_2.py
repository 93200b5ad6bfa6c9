"""Checkpoints of format 2 open whole, and go on as they would have."""

import pytest
import torch
from format_2_runs import END, FOLDER, RUNS, SAVED_AT, build, precise_weights, train
from stored import distance, weight

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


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


def test_a_folder_opens_whole():
    model, optimizer = build("auto", "bfloat16")
    optimizer.load_distributed_checkpoint(model, FOLDER / "auto-bfloat16")
    assert_ends_as_saved(model, optimizer, saved_run("auto", "bfloat16"))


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
