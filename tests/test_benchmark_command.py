"""`muon-adamw benchmark`, on smaller workloads than it really uses."""

import re

import pytest
import torch
from reference import error, plain_loop

import muon_adamw
from muon_adamw.tools.benchmark import accuracy, contenders, contest, timing, workloads
from muon_adamw.tools.cli import main

WORKLOADS = {"first": workloads.gpt_layer(32), "second": [workloads.convolution(24, 8, 3)]}


@pytest.fixture
def command(monkeypatch, capsys):
    monkeypatch.setattr(workloads, "for_command", lambda: WORKLOADS)
    monkeypatch.setattr(timing, "_LEAST_SECONDS", 0)
    monkeypatch.setattr(timing, "product_rate", lambda *_: 1e12)

    def run(*arguments):
        return main(["benchmark", *arguments]), *capsys.readouterr()

    return run


@pytest.mark.parametrize("shape", [(16, 40), (40, 16)])
def test_both_references_are_the_definition(shape):
    gradient = torch.randn(shape)
    expected = -0.01 * 0.2 * 40**0.5 * plain_loop(gradient, torch.float64)
    assert error(accuracy.exact_first_update(gradient), expected) < 1e-6
    assert error(accuracy.plain_first_update(gradient, {"ns_compile": True}), expected) < 1e-6


@pytest.mark.parametrize("options", [[], ["--option", "ns_method=halley"]], ids=str)
def test_the_output_is_a_markdown_table_with_the_versions(command, options):
    status, out, _ = command(*options)
    assert status == 0
    header, rule, *rows = (line.split("|")[1:-1] for line in out.splitlines() if line[:1] == "|")
    assert len(header) == len(rule) == 6
    assert all(re.fullmatch("-+:?", cell) for cell in rule)
    assert [row[0].strip() for row in rows] == list(WORKLOADS)
    for *_, ours, theirs in rows:
        assert float(ours.strip(" %")) < float(theirs.strip(" %")) < 10
    assert f"muon-adamw {muon_adamw.__version__}" in out
    assert f"PyTorch {torch.__version__}" in out
    assert ("ns_method='halley'" in out) == bool(options)


@pytest.mark.parametrize("factor", [1.2, torch.nan])
def test_a_wrong_update_of_any_shape_fails_the_check(command, monkeypatch, factor):
    build = contenders.ours

    def faulty(*arguments):
        contender = build(*arguments)
        contender.optimizer.register_step_post_hook(
            lambda *_: contender.first_matrices[-1].mul_(factor)
        )
        return contender

    monkeypatch.setattr(contenders, "ours", faulty)
    status, out, err = command()
    assert status == 1
    assert "outside the contract" in out
    assert "less accurate than it should be on first, second" in err


def test_what_does_not_fit_is_named(command, monkeypatch):
    run = contest.run

    def cramped(workload, *arguments):
        if workload is WORKLOADS["second"]:
            raise torch.OutOfMemoryError
        return run(workload, *arguments)

    monkeypatch.setattr(contest, "run", cramped)
    assert "Left out: second (out of memory)" in command()[1]
    monkeypatch.setattr(timing, "product_rate", lambda *_: 1.0)
    assert "Left out: second (too slow here)" in command()[1]


def test_the_device_finishes_before_and_after_each_timed_step(monkeypatch):
    events = []
    monkeypatch.setattr(timing, "_LEAST_SECONDS", 0)
    monkeypatch.setattr(torch.accelerator, "synchronize", lambda _: events.append("wait"))
    timing.interleaved({"step": lambda: events.append("step")}, 2, torch.device("meta"))
    assert events == 2 * ["wait", "step", "wait"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [("--device abacus", "'abacus' is not available"), ("--option ns_steps=0", "ns_steps")],
)
def test_bad_input_gets_one_line(command, arguments, cause):
    status, out, err = command(*arguments.split())
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert cause in err
