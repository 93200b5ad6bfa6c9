"""The sweep and the verdict of `compare`, on made-up losses."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from muon_adamw import Grid
from muon_adamw.tools.comparison.run import Point, Run
from muon_adamw.tools.comparison.summary import summarise
from muon_adamw.tools.comparison.sweep import Trial, best_trial, needed_trial, tune

LEARNING_RATES = (1e-3, 2e-3, 4e-3)
octaves = st.floats(-2.4, 2.4)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(octaves, octaves, octaves)
def test_each_optimizer_finds_its_best_learning_rates_with_the_same_budget(first, second, third):
    """The loss is a bowl, whose bottom may be outside the grid."""
    bottoms = {"one": {"lr": first}, "two": {"lr": second, "adamw_lr": third}}
    grids = {"one": Grid(LEARNING_RATES), "two": Grid(LEARNING_RATES, adamw_lr=LEARNING_RATES)}
    calls = []

    def misses(name, trial):
        return [math.log2(vars(trial)[axis] / 2e-3) - at for axis, at in bottoms[name].items()]

    def bowl(name, trial):
        calls.append((name, trial))
        return math.hypot(*misses(name, trial)) + trial.weight_decay

    losses = tune(grids, bowl)
    assert len(losses["one"]) == len(losses["two"]) == len(calls) / 2
    for name, grid in grids.items():
        best = best_trial(losses[name])
        assert max(map(abs, misses(name, best))) <= 0.5 + 1e-6
        assert best.weight_decay == 0
        assert needed_trial(grid, losses[name]) is None


def test_decay_extends_too_and_a_single_value_stays_fixed():
    losses = tune({"a": Grid([0.01], [0, 0.1])}, lambda _, t: abs(t.weight_decay - 0.8))["a"]
    assert list(losses) == [Trial(0.01, decay) for decay in (0, 0.1, 0.3, 0.9, 2.7)]


def test_a_grid_that_all_diverges_is_extended_downwards():
    losses = tune(
        {"a": Grid(LEARNING_RATES, [0])}, lambda _, t: math.inf if t.lr > 3e-4 else -t.lr
    )["a"]
    assert best_trial(losses).lr == 2.5e-4


def test_extension_has_a_limit():
    grid = Grid(LEARNING_RATES, [0])
    losses = tune({"a": grid}, lambda _, trial: -trial.lr)["a"]
    assert len(losses) == 3 + 6
    assert needed_trial(grid, losses) is not None


@pytest.mark.parametrize("rates", [[], [0], [-1e-3], [math.nan], [math.inf], 1e-3, ["1e-3"]])
def test_a_bad_grid_is_refused(rates):
    with pytest.raises(ValueError, match="lr must be a list of finite numbers above 0"):
        Grid(rates)


def finals(optimizer, losses, seconds=10.0):
    """Runs whose loss falls in a line from 4; None diverged."""
    return [
        Run(
            optimizer,
            Trial(0.01, 0.1),
            seed,
            curve=[Point(0, 0, 0, 4, {}), Point(10, 1000, seconds, loss, {})] if loss else [],
            diverged=loss is None,
            model_seconds=1.0,
        )
        for seed, loss in enumerate(losses, start=1)
    ]


@pytest.mark.parametrize(
    ("hybrid", "seconds", "winner", "words"),
    [
        ([1.8, 2.0, 2.2], 12, "MuonAdamW", "2.00 ± 0.20 for MuonAdamW and 3.00 ± 0.10 for AdamW"),
        ([1.8, 2.0, 2.2], 12, "MuonAdamW", "50% of AdamW's tokens, in 60% of its time"),
        ([1.8, 2.0, 2.2], 30, "MuonAdamW", "AdamW wins on wall-clock time"),
        ([2.8, 2.9, 3.0], 12, None, "difference is within the spread of seeds"),
        ([3.4, 3.5, 3.6], 12, "AdamW", "reached AdamW's final loss on 0 of 3 seeds"),
        ([1.8, None, 2.2], 12, None, "AdamW diverged on 0 of 3 seeds and MuonAdamW on 1"),
    ],
)
def test_verdict(hybrid, seconds, winner, words):
    runs = finals("AdamW", [2.9, 3.0, 3.1]) + finals("MuonAdamW", hybrid, seconds)
    summary = summarise(runs, None, [])
    assert summary.winner == winner
    assert words in summary.verdict
    assert "unreliable" not in summary.verdict


def test_a_given_target_is_interpolated():
    summary = summarise(finals("AdamW", [3, 3]) + finals("MuonAdamW", [2, 2]), 3.5, [])
    assert summary.standings["AdamW"].seconds_to_target.mean == 5
    assert summary.standings["MuonAdamW"].tokens_to_target.mean == 250


def test_the_verdict_admits_a_busy_machine_and_unfinished_tuning():
    runs = finals("AdamW", [3, 3]) + finals("MuonAdamW", [2, 2])
    runs[0].model_seconds *= 2
    verdict = summarise(runs, None, ["AdamW"]).verdict
    assert "times are unreliable" in verdict
    assert "Tuning stopped before AdamW's best trial" in verdict
