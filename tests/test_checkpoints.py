import copy
import io
import logging
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from runs import assert_same, hybrid, params_of, snapshot, train

FIXTURES = Path(__file__).parent / "fixtures"
EVERYTHING = {"normuon_beta2": 0.9, "amsgrad": True, "cautious_decay": True, "master_weights": True}


def through_a_file(checkpoint):
    file = io.BytesIO()
    torch.save(checkpoint, file)
    file.seek(0)
    return torch.load(file, weights_only=True, map_location="cpu")


def resumed(original, fresh):
    with torch.no_grad():
        for target, source in zip(params_of(fresh), params_of(original), strict=True):
            target.copy_(source)
    fresh.load_state_dict(through_a_file(original.state_dict()))
    return fresh


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("options", [{"master_weights": True}, EVERYTHING], ids=["base", "all"])
def test_resume_is_bit_identical(backend, dtype, options):
    original = train(hybrid(dtype, ns_backend=backend, **options), range(3))
    fresh = resumed(original, hybrid(dtype, ns_backend=backend, master_weights=True, lr=9.0))
    assert_same(snapshot(train(fresh, [3, 4])), snapshot(train(original, [3, 4])))
    assert fresh.state_dict()["param_groups"] == original.state_dict()["param_groups"]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda o: pickle.loads(pickle.dumps(o))])
def test_a_copy_takes_the_same_steps_on_its_own_weights(backend, clone):
    original = train(hybrid(ns_backend=backend, on_nonfinite="raise", track_updates=True), [0])
    twin = clone(original)
    assert (twin.on_nonfinite, twin.track_updates) == ("raise", True)
    assert_same(snapshot(train(twin, [1, 2])), snapshot(train(original, [1, 2])))


def test_loaded_state_is_a_copy():
    original, other = train(hybrid(), [0]), hybrid()
    before = snapshot(original)
    other.load_state_dict(original.state_dict())
    train(other, [1])
    assert_same(snapshot(original), before)


def test_counts_and_numpy_numbers_survive(caplog):
    original = train(hybrid(), [0])
    original.param_groups[0]["lr"] = np.float64(0.5)
    params_of(original)[3].grad[0] = float("nan")
    with pytest.warns(RuntimeWarning):
        original.step()
    with caplog.at_level(logging.INFO, "muon_adamw"):
        report = resumed(original, hybrid()).report()
    assert report == original.report()
    assert (report.skipped_steps, report.groups[1].nonfinite, report.groups[0].lr) == (1, 1, 0.5)
    assert str(report) in caplog.text


@pytest.mark.parametrize("rate", [float, torch.tensor], ids=["number", "tensor"])
def test_a_run_whose_schedule_ends_below_zero_can_be_reported_and_loaded(rate):
    original = hybrid(lr=rate(0.1))
    cycle = torch.optim.lr_scheduler.OneCycleLR(original, 0.1, 10, anneal_strategy="linear")
    for seed in range(10):
        train(original, [seed])
        cycle.step()
    fresh = resumed(original, hybrid())
    assert fresh.report() == original.report()
    assert fresh.report().groups[0].lr < 0
    assert_same(snapshot(resumed(fresh, original)), snapshot(fresh))
    with pytest.raises(ValueError, match=r"lr=-0\.01.*at least 0"):
        fresh.step()


def test_format_1_always_loads():
    saved = torch.load(FIXTURES / "format-1.pt", weights_only=True)
    optimizer = hybrid(torch.bfloat16, master_weights=True)
    optimizer.load_state_dict(saved["optimizer"])
    assert_same(optimizer.state_dict()["state"], saved["optimizer"]["state"])
    for p, weight in zip(params_of(optimizer), saved["weights"], strict=True):
        p.data = weight
    for p, gradient in zip(params_of(optimizer), saved["next gradients"], strict=True):
        p.grad = gradient
    optimizer.step()
    torch.testing.assert_close(
        optimizer.state_dict()["state"], saved["next state"], rtol=0, atol=1e-4
    )


def in_group(index, **changes):
    return lambda checkpoint: checkpoint["param_groups"][index].update(changes)


def in_state(key, **changes):
    return lambda checkpoint: checkpoint["state"][key].update(changes)


MISFITS = [
    (lambda c: c["param_groups"].pop(), "1 parameter groups and this optimizer has 2"),
    (lambda c: c.pop("state"), "not a whole MuonAdamW checkpoint"),
    (in_group(0, algorithm="adamw"), "group 0: algorithm is 'adamw' in the checkpoint"),
    (in_group(1, params=[3], param_names=["table"]), "1 parameters in the checkpoint and 2 here"),
    (in_group(0, param_names=["twin", "tall", "wide"]), "'wide': the checkpoint has 'twin'"),
    (in_group(0, muon_shape=(2, 6, 40)), r"muon_shape is \(2, 6, 40\) in the checkpoint and None"),
    (in_group(0, muon_transposed=True), "muon_transposed"),
    (in_group(0, ns_batch_size=2), "ns_batch_size.*keep_execution_options=True"),
    (in_group(0, ns_backend="torch"), "ns_backend.*keep_execution_options=True"),
    (in_group(0, param_names=torch.ones(3)), "not a whole MuonAdamW"),
    (in_group(0, momentum=7), "momentum=7"),
    (in_group(0, steps_taken="many"), "steps_taken is 'many'"),
    (in_group(0, muon_adamw_format=99), "format 99.*upgrade"),
    (in_state(0, momentum_buffer=torch.zeros(40, 12)), r"'wide'.*shape \(40, 12\), not \(12, 40\)"),
    (in_state(4, exp_avg=[0.0]), "'bias'.*exp_avg is not a dense"),
    (lambda c: c["state"].update({"3": c["state"].pop(3)}), "key '3', which none of its groups"),
    (lambda c: c["state"][3].pop("exp_avg_sq"), "'table'.*has no exp_avg_sq"),
]


@pytest.mark.parametrize(("damage", "message"), MISFITS, ids=[message for _, message in MISFITS])
def test_a_misfit_is_named_and_changes_nothing(damage, message):
    checkpoint = through_a_file(train(hybrid(lr=0.5), [0, 1]).state_dict())
    damage(checkpoint)
    optimizer = train(hybrid(), [2])
    before, groups = snapshot(optimizer), optimizer.state_dict()["param_groups"]
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(checkpoint)
    assert_same(snapshot(optimizer), before)
    assert optimizer.state_dict()["param_groups"] == groups


@settings(max_examples=300)
@given(data=st.data())
def test_a_damaged_checkpoint_is_refused_or_can_be_stepped(data):
    optimizer = train(hybrid(**EVERYTHING), [0])
    before, checkpoint = snapshot(optimizer), copy.deepcopy(optimizer.state_dict())
    holders = [
        checkpoint,
        checkpoint["state"],
        *checkpoint["state"].values(),
        *checkpoint["param_groups"],
    ]
    holder = data.draw(st.sampled_from(holders))
    key = data.draw(st.sampled_from(list(holder)))
    junk = [
        None,
        -1,
        2**70,
        "x",
        [],
        [[1]],
        {},
        {"a": 1},
        torch.ones(3),
        torch.ones(2, 2).long(),
        0.5,
    ]
    if data.draw(st.booleans()):
        del holder[key]
    else:
        holder[key] = data.draw(st.sampled_from(junk))
    try:
        optimizer.load_state_dict(checkpoint)
    except ValueError:
        assert_same(snapshot(optimizer), before)
        return
    if key == "lr" and holder.get(key) == -1:  # A finished schedule can leave one, so it loads.
        with pytest.raises(ValueError, match=r"lr=-1\.0 is invalid"):
            train(optimizer, [1])
        assert_same(snapshot(optimizer), before)
    else:
        assert all(p.isfinite().all() for p in params_of(train(optimizer, [1])))


def test_another_optimizers_checkpoint_points_to_adopt_state():
    optimizer = hybrid()
    with pytest.raises(ValueError, match="adopt_state"):
        optimizer.load_state_dict(train(torch.optim.AdamW(params_of(optimizer)), [0]).state_dict())


def test_execution_options_are_kept_when_missing_or_when_asked():
    checkpoint = train(hybrid(ns_batch_size=2), [0]).state_dict()
    keeping = hybrid(ns_backend="torch", keep_execution_options=True)
    keeping.load_state_dict(checkpoint)
    assert [keeping.param_groups[0][key] for key in ("ns_backend", "ns_batch_size")] == [
        "torch",
        None,
    ]
    for group in checkpoint["param_groups"]:
        del group["ns_batch_size"]
    optimizer = hybrid(ns_batch_size=5)
    optimizer.load_state_dict(checkpoint)
    assert optimizer.param_groups[0]["ns_batch_size"] == 5


def test_load_hooks_see_the_whole_checkpoint_and_the_loaded_state():
    optimizer, seen = hybrid(), []
    optimizer.register_load_state_dict_pre_hook(lambda _, given: given["nested"])
    optimizer.register_load_state_dict_post_hook(lambda loaded: seen.append(len(loaded.state)))
    optimizer.load_state_dict({"nested": train(hybrid(), [0]).state_dict()})
    assert seen == [5]


def test_reloading_mends_the_state_of_a_model_that_was_cast():
    optimizer = train(hybrid(), [0])
    for p in params_of(optimizer):
        p.data, p.grad = p.data.double(), None
    optimizer.load_state_dict(optimizer.state_dict())
    assert {group.state_dtype for group in train(optimizer, [1]).report().groups} == {torch.float64}
