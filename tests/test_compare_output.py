"""The folder, the page and the command of `compare`."""

import itertools
import json
import random
import re
import shutil
import sys
import threading
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from tiny_task import batches, loss, make_model, task
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from muon_adamw import Grid, MuonAdamW, compare
from muon_adamw.tools.cli import main
from muon_adamw.tools.comparison.chart import curve_charts, learning_rate_chart, update_chart
from muon_adamw.tools.comparison.digest import digest


def outcomes(comparison):
    return [(run.optimizer, run.trial, run.seed, run.loss) for run in comparison.runs]


def test_an_interrupted_comparison_continues_from_its_finished_runs(tmp_path):
    grid = Grid([0.01, 0.03], [0.1])
    arguments = task(adamw_grid=grid, muon_grid=grid, steps=3)
    evaluations = itertools.count(1)

    def interrupted_loss(model, batch):
        if batch["split"] == "validation" and next(evaluations) > 3 * 4:
            raise KeyboardInterrupt
        return loss(model, batch)

    with pytest.raises(KeyboardInterrupt):
        compare(**{**arguments, "loss": interrupted_loss}, out=tmp_path)
    finished = json.loads((tmp_path / "results.json").read_text())["runs"]
    assert len(finished) == 3
    assert outcomes(compare(**arguments, out=tmp_path)) == outcomes(compare(**arguments))
    assert json.loads((tmp_path / "results.json").read_text())["runs"][:3] == finished


def edited_model(index, layer):
    model = make_model()
    model[index] = layer
    return model


def edited_late_batch(split, seed):
    """Only the last seed's last batch differs."""
    *early, last = batches(split, seed)
    return [*early, {**last, "targets": last["targets"] + (split == "train" and seed == 2)}]


def loss_with_a_late_penalty(model, batch):
    model.calls = getattr(model, "calls", 0) + model.training
    return loss(model, batch) + (model.calls > 5) * model[0].weight.square().sum()


def test_another_experiment_is_not_overwritten(tmp_path):
    compare(**task(out=tmp_path))
    saved = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for difference, change in {
        "steps": {"steps": 7},
        "muon_grid": {"muon_grid": Grid([0.02])},
        "options": {"options": {"momentum": 0.9}},
        "initial_weights": {"make_model": lambda: make_model().append(nn.Linear(2, 2))},
        "initial_loss": {"loss": lambda model, batch: 2 * loss(model, batch)},
        "training_batches": {"batches": lambda split, seed: batches(split, seed + 1)},
        "architecture, initial_loss": {"make_model": lambda: edited_model(2, nn.Dropout(0.9))},
        r"\(training_batches differ": {"batches": edited_late_batch},
        "did not repeat": {"loss": loss_with_a_late_penalty},
        "count_tokens": {"count_tokens": lambda batch: 32},
    }.items():
        with pytest.raises(ValueError, match=f"another experiment.*{difference}"):
            compare(**task(out=tmp_path, **change))
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == saved


def test_a_task_with_nondeterministic_kernels_continues(tmp_path):
    jitter = random.Random(0)

    def noisy_loss(model, batch):
        error = loss(model, batch)
        return error + (not model.training) * 1e-5 * jitter.random()

    first, second = (compare(**task(loss=noisy_loss, steps=2, out=tmp_path)) for _ in range(2))
    assert second.runs == first.runs


@pytest.mark.parametrize(
    "wrap",
    [str, np.array, lambda n: {n, "a"}, lambda n: (threading.Lock(), torch.tensor(n))],
    ids=["text", "numpy", "set", "unpicklable"],
)
def test_any_content_of_a_batch_counts(wrap):
    assert digest([wrap(1)]) == digest([wrap(1)]) != digest([wrap(2)])


def test_results_may_be_saved_again_but_not_changed(tmp_path):
    first = compare(**task(steps=2, out=tmp_path))
    path = tmp_path / "results.json"
    results = json.loads(path.read_text())
    path.write_text(json.dumps(results, indent=4, sort_keys=True), "utf-8-sig", newline="\r\n")
    assert compare(**task(steps=2, out=tmp_path)).runs == first.runs
    results["runs"][-1]["curve"][-1]["loss"] /= 2
    for format_number in "321":
        damaged = json.dumps({**results, "format": f"muon-adamw compare {format_number}"})
        path.write_text(damaged)
        with pytest.raises(ValueError, match=r"results\.json that is damaged"):
            compare(**task(steps=2, out=tmp_path))
        assert path.read_text() == damaged


def test_a_folder_of_the_previous_format_is_kept_and_run_anew(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("muon_adamw.tools.comparison.folder._FORMAT", "muon-adamw compare 2")
        compare(**task(steps=2, out=tmp_path))
    earlier = (tmp_path / "results.json").read_bytes()
    compare(**task(steps=2, out=tmp_path))
    assert [kept.read_bytes() for kept in tmp_path.glob("earlier-*/results.json")] == [earlier]


def test_a_folder_of_the_first_release_is_kept_and_run_anew(tmp_path):
    released = Path(__file__).parent / "fixtures" / "compare-0.1.0.json"
    shutil.copy(released, tmp_path / "results.json")
    comparison = compare(**task(steps=2, out=tmp_path))
    (kept,) = tmp_path.glob("earlier-*/results.json")
    assert kept.read_bytes() == released.read_bytes()
    old_seconds = {run["total_seconds"] for run in json.loads(kept.read_text())["runs"]}
    assert old_seconds.isdisjoint(run.total_seconds for run in comparison.runs)


@pytest.mark.parametrize("name", ["results.json", "report.html", "loss.svg"])
@pytest.mark.parametrize("content", ["", "[1]", '{"settings": 3}'])
def test_someone_elses_file_is_not_overwritten(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    with pytest.raises(ValueError, match=f"{name}.*another output folder"):
        compare(**task(out=tmp_path))
    assert [path.read_text() for path in tmp_path.iterdir()] == [content]


def test_the_page_is_self_contained_and_names_stay_text(tmp_path):
    name = '</title><script>"é" & <img src=x>'
    compare(**task(out=tmp_path, name=name, notes=name))
    tags, texts = [], []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.extend([tag, *dict(attributes)])
    parser.handle_data = texts.append
    parser.feed(page := (tmp_path / "report.html").read_text("utf-8"))
    assert not {"script", "img", "link", "src", "href"} & set(tags)
    assert tags.count("svg") == 1 + 1 + 3
    assert sum(text.startswith("Held-out loss against") for text in texts) == 2
    assert all(link.startswith("#") for link in re.findall(r'(?:href="|url\()(.)', page))
    assert texts.count(f"MuonAdamW against AdamW: {name}") == 2
    assert "seconds of training" in ElementTree.parse(tmp_path / "loss.svg").getroot().itertext()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("values", [[], [0.0, 0.0], [1.0, 1.0], [1e-45, 3e38], [-3e38, 3e38]])
def test_any_finite_values_can_be_drawn(values):
    comparison = compare(**task(steps=2))
    for run in comparison.runs:
        run.curve = [
            replace(point, loss=value, update_ratios={"muon_decay": abs(value)})
            for point, value in zip(run.curve, values, strict=False)
        ]
        run.diverged = not values
    charts = curve_charts(comparison), learning_rate_chart(comparison)
    for svg in (*charts, update_chart(comparison, "muon_decay", 96)):
        assert "MuonAdamW" in ElementTree.fromstring(svg).itertext()


@pytest.mark.parametrize(
    ("first", "last", "is_logarithmic"), [(3, 2, False), (30, 2, True), (30, -2, False)]
)
def test_the_axis_is_logarithmic_where_the_losses_need_it(first, last, is_logarithmic):
    comparison = compare(**task(steps=2, target_loss=last))
    for run in comparison.runs:
        values = (first, last) if run.is_final else [first if run.optimizer == "AdamW" else last]
        run.curve = [replace(p, loss=value) for p, value in zip(run.curve, values, strict=True)]
    for svg in (curve_charts(comparison), learning_rate_chart(comparison)):
        assert ("logarithmic scale" in svg) == is_logarithmic


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(arguments):
        status = main(["compare", *arguments.split()])
        return status, "".join(capsys.readouterr())

    return run


def test_the_command_takes_a_users_function(command):
    status, output = command("tiny_task:task --quick --seeds 3 --separate-rates")
    assert status == 0
    results = json.loads(Path("comparison-quick/results.json").read_text())
    assert " ".join(results["summary"]["verdict"].split()) in " ".join(output.split())
    assert (results["settings"]["steps"], results["settings"]["seeds"]) == (2, 3)
    assert results["settings"]["versions"]["torch"] == torch.__version__
    assert results["summary"]["standings"]["MuonAdamW"]["best"]["adamw_lr"] == 0.01


def test_the_command_enters_the_chosen_class_on_a_users_task(command):
    assert command("tiny_task:task --optimizer AutoMuonAdamW")[0] == 0
    results = json.loads(Path("comparison/results.json").read_text())
    assert list(results["summary"]["standings"]) == ["AdamW", "AutoMuonAdamW"]


def test_the_command_passes_options_to_the_hybrid(command):
    seen = set()

    def record(optimizer, args, kwargs):
        if isinstance(optimizer, MuonAdamW):
            group = optimizer.param_groups[0]
            seen.add((group["momentum"], group["nesterov"], group["ns_backend"]))

    options = "--option momentum=0.5 --option nesterov=false --option ns_backend=torch"
    with register_optimizer_step_pre_hook(record):
        assert command(f"tiny_task:task --steps 1 {options}")[0] == 0
    assert seen == {(0.5, False, "torch")}


def test_the_command_runs_the_built_in_model_and_notices_an_edited_text(command):
    Path("text.txt").write_text("So many words. " * 1000)
    arguments = "--text text.txt --quick --steps 1 --seeds 2 --out results"
    assert command(arguments)[0] == 0
    assert "AutoMuonAdamW against AdamW" in Path("results/report.html").read_text("utf-8")
    assert "Reusing" in command(arguments)[1]
    assert "(optimizer, muon_grid differ)" in command(f"{arguments} --optimizer MuonAdamW")[1]
    Path("text.txt").write_text("No" + Path("text.txt").read_text()[2:])
    status, output = command(arguments)
    assert status == 1
    assert "another experiment" in output


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--text missing.txt", "No such file"),
        ("os:getcwd", "must return a dict"),
        ("builtins:dict", "missing a required argument: 'make_model'"),
        ("os:getcwd --text a.txt", "brings its own data"),
    ],
)
def test_the_command_explains_bad_input_and_writes_nothing(command, tmp_path, arguments, cause):
    status, output = command(arguments)
    assert (status, output.count("\n")) == (1, 1)
    assert cause in output
    assert not list(tmp_path.iterdir())
