"""`compare` with the user's own metric."""

import json

import pytest
import torch
from test_compare_logic import finals
from tiny_task import batches, loss, task

from muon_adamw import Grid, compare
from muon_adamw.tools.comparison.criterion import Criterion
from muon_adamw.tools.comparison.run import Point
from muon_adamw.tools.comparison.summary import summarise

RATES = Grid([0.003, 0.01, 0.03], [0.1])


def sign_accuracy(model, batch):
    return (model(batch["inputs"]).sign() == batch["targets"].sign()).float().mean()


def tuned(**changes):
    comparison = compare(**task(steps=2, adamw_grid=RATES, muon_grid=RATES, **changes))
    return [(run.optimizer, run.trial, run.seed, run.loss) for run in comparison.runs]


def test_tuning_follows_the_metric_in_its_direction_and_the_loss_breaks_ties():
    by_loss = tuned()
    assert tuned(metric=lambda m, b: -loss(m, b), higher_is_better=True) == by_loss
    assert tuned(metric=lambda m, b: 1, higher_is_better=True) == by_loss
    worst = tuned(metric=lambda m, b: -loss(m, b), higher_is_better=False)
    assert worst[-1][3] > by_loss[-1][3]


def test_a_metric_that_samples_leaves_training_alone():
    sampled = compare(**task(metric=lambda m, b: torch.rand(1), higher_is_better=True))
    assert [run.loss for run in sampled.runs] == [run.loss for run in compare(**task()).runs]


def test_the_metric_is_scored_on_held_out_data_and_reported(tmp_path):
    models = []

    def accuracy(model, batch):
        assert (model.training, torch.is_grad_enabled()) == (False, False)
        models.append(model)
        return sign_accuracy(model, batch).item()

    comparison = compare(**task(metric=accuracy, higher_is_better=True, out=tmp_path))
    expected = sum(sign_accuracy(models[-1].eval(), batch) for batch in batches("test", 0)) / 4
    assert comparison.runs[-1].metric == pytest.approx(expected.item())
    assert "Held-out accuracy" in str(comparison)
    page = (tmp_path / "report.html").read_text("utf-8")
    for name in ("accuracy", "loss"):
        assert f"Held-out {name} against tokens" in page
        assert f"Validation {name} against learning rate" in page
    saved = json.loads((tmp_path / "results.json").read_text())
    assert saved["settings"]["metric"] == {"name": "accuracy", "higher_is_better": True}

    def edited(model, batch):
        return accuracy(model, batch) / 2

    edited.__name__ = "accuracy"
    with pytest.raises(ValueError, match="did not repeat"):
        compare(**task(metric=edited, higher_is_better=True, out=tmp_path))


@pytest.mark.parametrize(
    ("higher_is_better", "target_loss", "winner", "tokens"),
    [(True, None, "MuonAdamW", 550), (False, None, "AdamW", 100), (True, 3.25, "MuonAdamW", 775)],
)
def test_the_verdict_and_the_race(higher_is_better, target_loss, winner, tokens):
    """The losses are equal, and the metric rises from 0 to 0.4 or 0.8."""
    runs = finals("AdamW", [3, 3]) + finals("MuonAdamW", [3, 3])
    for run in runs:
        last = 0.4 if run.optimizer == "AdamW" else 0.8
        run.curve = [Point(1, 100, 1, 4, {}, 0.0), Point(10, 1000, 10, 3, {}, last)]
    summary = summarise(runs, target_loss, [], Criterion("recall", higher_is_better))
    assert summary.winner == winner
    assert "recall over 2 seeds is 0.8 ± 0 for MuonAdamW" in summary.verdict
    assert summary.standings["MuonAdamW"].tokens_to_target.mean == tokens


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"metric": sign_accuracy}, "say which way"),
        ({"higher_is_better": True}, "pass metric too"),
        ({"metric": "accuracy", "higher_is_better": True}, "must be a function"),
        ({"metric": lambda m, b: m(b["inputs"]), "higher_is_better": True}, "one number"),
        ({"metric": lambda m, b: {"f1": 1.0}, "higher_is_better": True}, "one number"),
    ],
)
def test_a_bad_metric_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        compare(**task(**changes))
