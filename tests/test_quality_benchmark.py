"""The quality benchmark's tuning, verdicts and cache, and one quick contest."""

import dataclasses
import math
import shutil
from functools import partial
from pathlib import Path

import pytest
from benchmarks.quality import fingerprints, training
from benchmarks.quality.__main__ import main
from benchmarks.quality.contest import contest, descend
from benchmarks.quality.contestants import BASELINE, CONTESTANTS, DEFAULT, Contestant
from benchmarks.quality.runs import Runs
from benchmarks.quality.tasks import gpt
from benchmarks.quality.verdict import Verdict, judge

import muon_adamw
from muon_adamw.tools.training import model


@pytest.fixture
def replace_gpt(monkeypatch):
    return lambda **fields: monkeypatch.setattr(
        gpt, "TASK", dataclasses.replace(gpt.TASK, **fields)
    )


def test_a_quick_contest_is_won_and_then_comes_from_the_cache(
    replace_gpt, monkeypatch, threads, tmp_path, capsys
):
    replace_gpt(run=partial(gpt.pretrain, steps=30, windows=2))
    monkeypatch.setattr(gpt, "TEST_BATCHES", 2)
    chart = tmp_path / "chart.png"
    command = ["--tasks=gpt", "--seeds=1", f"--cache={tmp_path / 'runs.json'}", f"--chart={chart}"]
    main(command)
    table = capsys.readouterr().out
    assert f"{DEFAULT} at AdamW's best rate: 1 ahead." in table
    assert chart.read_bytes().startswith(b"\x89PNG")

    replace_gpt(run=lambda *_: pytest.fail("a finished run was repeated"))
    main(command)
    assert capsys.readouterr().out == table


def test_tuning_follows_the_mean_of_the_seeds_and_divergence_is_reported(replace_gpt, tmp_path):
    def run(optimizer_class, lr, seed):
        place = round(math.log(lr, 3))
        if place == -2 and optimizer_class.func is muon_adamw.AutoMuonAdamW:
            raise FloatingPointError
        return {"loss": (place - (-2, -3, -4)[seed]) ** 2 if place < 0 else math.nan}

    replace_gpt(run=run, first_lr=9.0)
    rows = contest(Runs(tmp_path / "runs.json"), "gpt", [DEFAULT], seeds=3)
    assert [row.lr for row in rows] == pytest.approx([3**-4, 3**-3, 3**-2])
    assert [row.verdict(DEFAULT).value for row in rows] == ["level", "level", "diverged"]


def test_tuning_gives_up_where_every_rate_diverges():
    with pytest.raises(RuntimeError, match="no best rate"):
        descend(lambda place: math.inf, 0)


@pytest.mark.parametrize(
    ("ours", "adamw", "verdict"),
    [
        ([6, 7, 8], [9, 10, 11], Verdict.BETTER),
        ([11, 11.5, 12], [9, 10, 11], Verdict.LEVEL),
        ([12, 13, 14], [9, 10, 11], Verdict.WORSE),
        # A contestant's own spread spoils a lead, and excuses no deficit.
        ([1, 7, 13], [9, 10, 11], Verdict.LEVEL),
        ([9, 9, 90], [9, 10, 11], Verdict.WORSE),
        ([1, 1, math.inf], [9, 10, 11], Verdict.DIVERGED),
        ([9, 9, 9], [1, 1, math.inf], Verdict.BETTER),
        ([math.inf], [math.inf], Verdict.LEVEL),
        ([9.99], [10], Verdict.AHEAD),
        ([10.01], [10], Verdict.BEHIND),
    ],
)
def test_verdicts(ours, adamw, verdict):
    assert judge(ours, adamw) == verdict


def test_other_options_are_run_anew(replace_gpt, monkeypatch, tmp_path):
    replace_gpt(run=lambda optimizer_class, *_: {"loss": len(optimizer_class.keywords)})
    runs = Runs(tmp_path / "runs.json")
    assert runs.scores("gpt", BASELINE, 1e-3, 0) == {"loss": 0}
    monkeypatch.setitem(CONTESTANTS, BASELINE, Contestant("torch.optim:AdamW", {"amsgrad": True}))
    assert runs.scores("gpt", BASELINE, 1e-3, 0) == {"loss": 1}


OF_TASK = partial(fingerprints.task_fingerprint.__wrapped__, gpt.__name__, ())
OF_LIBRARY = fingerprints.library_fingerprint.__wrapped__


@pytest.mark.parametrize(
    ("module", "fingerprint"), [(training, OF_TASK), (model, OF_TASK), (muon_adamw, OF_LIBRARY)]
)
def test_a_fingerprint_follows_code_but_not_comments(module, fingerprint, monkeypatch, tmp_path):
    copy = Path(shutil.copy(module.__file__, tmp_path))
    monkeypatch.setattr(module, "__file__", str(copy))
    before, source = fingerprint(), copy.read_text("utf-8")
    copy.write_text(source + "# A comment.\n", "utf-8")
    assert fingerprint() == before
    copy.write_text(source + "CHANGED = True\n", "utf-8")
    assert fingerprint() != before
