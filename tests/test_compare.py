"""`compare`: fairness, measurements, divergence and bad tasks."""

import itertools
import json
import random
import re
import sys

import pytest
import torch
from tiny_task import batches, loss, make_model, task
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from muon_adamw import AutoMuonAdamW, Grid, MuonAdamW, compare


def test_the_baseline_equals_a_hand_written_adamw_loop():
    torch.manual_seed(1)
    model = make_model()
    weights, biases = ([p for p in model.parameters() if p.ndim == rank] for rank in (2, 1))
    groups = [{"params": weights, "weight_decay": 0.1}, {"params": biases, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, lr=0.01, betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 6)
    torch.manual_seed(1)
    for batch in itertools.islice(itertools.cycle(batches("train", 1)), 6):
        before = nn.utils.parameters_to_vector(weights[:2])
        optimizer.zero_grad()
        loss(model, batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
    change = nn.utils.parameters_to_vector(weights[:2]) - before
    test_loss = sum(loss(model.eval(), batch).item() for batch in batches("test", 0)) / 4

    comparison = compare(**task())
    last = comparison.finals("AdamW")[0].curve[-1]
    assert last.loss == pytest.approx(test_loss, rel=1e-5)
    assert last.tokens == 6 * 16
    ratio = (change.norm() / before.norm()).item()
    assert last.update_ratios["muon_decay"] == pytest.approx(ratio, rel=1e-3)
    assert comparison.settings["groups"] == {
        "muon_decay": 96,
        "adamw_decay": 16,
        "adamw_no_decay": 18,
    }
    assert comparison.resume_identical == {"AdamW": True, "MuonAdamW": True}
    # Two moments for each of 130 elements, and six step counters.
    assert comparison.finals("AdamW")[0].state_bytes == 4 * (2 * 130 + 6)
    assert re.search(r"Optimizer state +1\.0 KiB", str(comparison))


@pytest.mark.parametrize("hybrid", [MuonAdamW, AutoMuonAdamW])
def test_both_optimizers_see_the_same_weights_data_dropout_rates_and_decay(hybrid):
    """With nothing learned, the two see equal gradients only if all else is equal too."""
    seen = {torch.optim.AdamW: [], hybrid: []}

    def record_and_freeze(optimizer, args, kwargs):
        step = set()
        for group in optimizer.param_groups:
            for p in group["params"]:
                step.add((p.sum().item(), p.grad.sum().item(), group["lr"], group["weight_decay"]))
            group["lr"] = 0.0
        seen[type(optimizer)].append(step)

    with register_optimizer_step_pre_hook(record_and_freeze):
        compare(**task(optimizer=hybrid))
    assert len(seen[hybrid]) > 3 * 6
    assert seen[torch.optim.AdamW] == seen[hybrid]


def test_the_automatic_class_gets_adamws_groups_and_races_to_its_final_loss():
    groups = {}

    def record(optimizer, args, kwargs):
        groups[type(optimizer)] = [
            (
                [p.shape for p in g["params"]],
                g["initial_lr"],
                g["betas"],
                g["eps"],
                g["weight_decay"],
            )
            for g in optimizer.param_groups
        ]

    with register_optimizer_step_pre_hook(record):
        comparison = compare(**task(optimizer=AutoMuonAdamW, steps=60, options={"eps": 1e-6}))
    assert groups[AutoMuonAdamW] == groups[torch.optim.AdamW]
    assert comparison.resume_identical == {"AdamW": True, "AutoMuonAdamW": True}
    assert comparison.figures()[0] == ["", "AdamW", "AutoMuonAdamW"]
    assert comparison.finals("AutoMuonAdamW")[0].backend == "native"
    assert "AutoMuonAdamW reached AdamW's final loss" in comparison.summary.verdict


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"optimizer": torch.optim.SGD}, "must be the class AutoMuonAdamW or MuonAdamW"),
        ({"muon_grid": Grid([0.1], adamw_lr=[0.1])}, "adamw_lr belongs to from_model"),
        ({"options": {"example_inputs": torch.ones(4)}}, "enter MuonAdamW"),
    ],
)
def test_what_the_chosen_optimizer_cannot_take_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        compare(**task(**{"optimizer": AutoMuonAdamW} | changes))


def test_test_data_and_fresh_seeds_come_only_after_tuning():
    def marked_loss(model, batch):
        return loss(model, batch) + 100 * (batch["split"] == "test")

    grid = Grid([0.03, 0.1, 0.3], [0.1])
    comparison = compare(**task(loss=marked_loss, adamw_grid=grid, muon_grid=grid))
    for name, standing in comparison.summary.standings.items():
        tuning = [run for run in comparison.runs if run.optimizer == name and run.seed == 0]
        best = min(tuning, key=lambda run: run.loss).trial
        assert len(tuning) == standing.trials == len(comparison.runs) / 2 - 2
        assert all(run.loss < 100 for run in tuning)
        finals = [(run.seed, run.trial, run.loss > 100) for run in comparison.finals(name)]
        assert finals == [(1, best, True), (2, best, True)]


@pytest.mark.parametrize(
    ("count_tokens", "share"), [(None, 13 / 397), (torch.numel, 13 * 9 / (13 * 9 + 384 * 2))]
)
def test_a_short_held_out_batch_weighs_what_it_holds(count_tokens, share):
    """Of 397 examples, only the 13 of the last batch, which is padded further, have a loss."""

    def uneven_batches(split, seed):
        return [*torch.zeros(6, 64, 2, dtype=torch.int64), torch.ones(13, 9, dtype=torch.int64)]

    def marked_loss(model, batch):
        return 0 * model(torch.ones(4)).sum() + batch[0, 0]

    changes = {"batches": uneven_batches, "loss": marked_loss, "count_tokens": count_tokens}
    comparison = compare(**task(steps=1, **changes))
    assert [run.loss for run in comparison.runs] == pytest.approx([share] * 6)


def test_a_loss_that_edits_its_batch_spoils_no_later_run():
    def editing_loss(model, batch):
        batch["inputs"] *= 2
        return loss(model, batch)

    def copying_loss(model, batch):
        return loss(model, {**batch, "inputs": batch["inputs"] * 2})

    editing, copying = (compare(**task(loss=f, steps=2)).runs for f in (editing_loss, copying_loss))
    assert [run.loss for run in editing] == [run.loss for run in copying]


def test_routing_options_hold_for_both_optimizers():
    trained = set()

    def record(optimizer, args, kwargs):
        trained.add(sum(p.numel() for group in optimizer.param_groups for p in group["params"]))

    options = {"overrides": {"0.*": "exclude"}, "example_inputs": torch.ones(1, 4)}
    with register_optimizer_step_pre_hook(record):
        compare(**task(steps=2, options=options))
    assert trained == {130 - 40}


def test_the_callers_generators_and_folder_are_left_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch_state, python_state = torch.get_rng_state(), random.getstate()
    compare(**task())
    assert torch.equal(torch.get_rng_state(), torch_state)
    assert random.getstate() == python_state
    assert not list(tmp_path.iterdir())


def test_a_lossy_resume_is_noticed(monkeypatch):
    monkeypatch.setattr(MuonAdamW, "load_state_dict", lambda self, state: None)
    assert compare(**task()).resume_identical == {"AdamW": True, "MuonAdamW": False}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can reset a process's peak")
def test_peak_memory_is_each_runs_own_and_covers_every_step():
    seeds = []

    def noted_batches(split, seed):
        seeds.append(seed)
        return batches(split, seed)

    def greedy_loss(model, batch):
        torch.ones(2**24 if seeds[-1] == 1 and model.training else 1)
        return loss(model, batch)

    comparison = compare(**task(batches=noted_batches, loss=greedy_loss, steps=2))
    greedy, modest = (run.peak_memory_bytes for run in comparison.finals("MuonAdamW"))
    assert modest < 2**24 < 0.9 * 2**26 < greedy


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can reset a process's peak")
def test_peak_memory_counts_the_model_once():
    """Not twice for the copy that measures updates, and no less for an earlier model's garbage."""

    def heavy_model():
        model = make_model()
        model.unused = nn.Parameter(torch.ones(2**23))
        model.cycle = [model]
        return model

    heavy = task(make_model=heavy_model, steps=1)
    peaks = [run.peak_memory_bytes for run in compare(**heavy).runs]
    assert peaks == pytest.approx([2**25] * 6, rel=0.15)


def raising_loss(model, batch):
    error = loss(model, batch)
    return -torch.distributions.Normal(error - error, 1.0).log_prob(error)


@pytest.mark.parametrize("diverging_loss", [loss, raising_loss])
@pytest.mark.parametrize("wild_grids", [["muon_grid"], ["adamw_grid", "muon_grid"]])
def test_divergence_is_a_result(tmp_path, diverging_loss, wild_grids):
    grids = dict.fromkeys(wild_grids, Grid([1e30], [0.1]))
    comparison = compare(**task(loss=diverging_loss, steps=20, out=tmp_path, **grids))
    assert comparison.summary.winner is None
    assert "MuonAdamW on 2" in comparison.summary.verdict
    assert all(run.diverged and run.steps < 20 for run in comparison.finals("MuonAdamW"))
    assert "diverged" in str(comparison)
    assert "diverged at step" in (tmp_path / "report.html").read_text("utf-8")
    json.loads((tmp_path / "results.json").read_text(), parse_constant=pytest.fail)


def test_a_bug_in_the_loss_is_not_taken_for_divergence():
    def buggy_loss(model, batch):
        if batch["split"] == "validation":
            raise RuntimeError("a real bug")
        return loss(model, batch)

    with pytest.raises(RuntimeError, match="a real bug"):
        compare(**task(loss=buggy_loss))


SHARED_MODEL = make_model()


def unseeded_model():
    model = make_model()
    nn.init.constant_(model[0].bias, random.SystemRandom().random())
    return model


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"make_model": lambda: SHARED_MODEL}, "the same '0.weight' twice"),
        ({"make_model": unseeded_model}, "different weights under the same seed"),
        ({"make_model": lambda: None}, "returned NoneType"),
        ({"make_model": lambda: make_model().requires_grad_(False)}, "no trainable"),
        ({"make_model": lambda: make_model().half()}, "return a float32 model"),
        ({"make_model": lambda: nn.Linear(4, 2)}, "no parameter of this model goes to Muon"),
        (
            {"batches": lambda split, _: batches(split, random.SystemRandom().getrandbits(32))},
            "same seed",
        ),
        ({"batches": lambda split, seed: iter(batches(split, seed))}, "ran out"),
        ({"batches": lambda split, seed: batches(split, seed) * (split != "test")}, "no batches"),
        ({"loss": lambda model, batch: loss(model, batch).item()}, "must return one number"),
        ({"count_tokens": lambda batch: 0}, "counts as empty"),
        ({"seeds": 1}, "seeds must be a whole number of at least 2"),
        ({"steps": 2.5}, "steps must be a whole number"),
        ({"target_loss": float("nan")}, "target_loss"),
        ({"muon_grid": [1e-3]}, "must be like Grid"),
        ({"adamw_grid": Grid([1e-3], adamw_lr=[1e-3])}, "belongs in muon_grid"),
        ({"options": {"lr": 1e-3}}, "lr is tuned"),
    ],
)
def test_an_unfair_or_broken_task_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        compare(**task(**change))
