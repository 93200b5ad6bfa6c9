"""A step is whole or absent, wherever it runs out of memory and whenever a signal comes."""

import copy
import faulthandler
import itertools
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from faults import STAGES, fault_at
from runs import assert_same, give_gradients, hybrid, params_of, snapshot, train

from muon_adamw import IncompleteStepError, MuonAdamW
from muon_adamw.backends import adamw

EVERYTHING = {"master_weights": True, "normuon_beta2": 0.9, "track_updates": True}


def everything(optimizer):
    return snapshot(optimizer), [group["steps_taken"] for group in optimizer.param_groups]


def out_of_memory():
    raise MemoryError


@pytest.mark.parametrize("earlier", [[], [0]], ids=["first step", "later step"])
@pytest.mark.parametrize("stage", STAGES)
def test_a_fault_before_the_write_changes_nothing_and_the_step_can_be_retried(
    backend, stage, earlier
):
    optimizer, twin = (
        train(hybrid(torch.bfloat16, ns_backend=backend, **EVERYTHING), earlier) for _ in range(2)
    )
    for each in (optimizer, twin):  # The master weight takes this up, but only in a whole step.
        params_of(each)[0].data[0] = 1
    with fault_at(stage, out_of_memory), pytest.raises(MemoryError):
        train(optimizer, [1])
    assert_same(everything(optimizer), everything(twin))
    assert_same(everything(train(optimizer, [1])), everything(train(twin, [1])))


def test_a_fault_in_the_write_stops_the_run_until_a_checkpoint_is_loaded(monkeypatch):
    optimizer = train(hybrid(), [0])
    saved = copy.deepcopy(optimizer.state_dict())
    with monkeypatch.context() as patch:
        patch.setattr(adamw, "_step", lambda *_: out_of_memory())
        with pytest.raises(IncompleteStepError, match="reload a checkpoint"):
            train(optimizer, [1])
    with pytest.raises(IncompleteStepError):
        optimizer.step()
    optimizer.load_state_dict(saved)
    assert train(optimizer, [1]).report().groups[0].steps == 2


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_handler_sees_a_whole_step_or_none_whichever_line_its_signal_comes_at(number):
    start = everything(train(hybrid(torch.bfloat16, **EVERYTHING), [0]))
    end = everything(train(hybrid(torch.bfloat16, **EVERYTHING), [0, 1]))
    outcomes, seen, pipeline = set(), [], os.path.join("muon_adamw", "step", "")

    def preempt(*_):
        seen.append(everything(optimizer))
        raise SystemExit

    def trace(frame, event, _):
        if event == "line" and next(lines) == when:
            signal.raise_signal(number)
        return trace if pipeline in frame.f_code.co_filename else None

    before, tracer = signal.signal(number, preempt), sys.gettrace()
    try:
        for when in itertools.count(0, 7):  # noqa: B007 (`trace` reads it)
            optimizer, lines = train(hybrid(torch.bfloat16, **EVERYTHING), [0]), itertools.count()
            give_gradients(optimizer, 1)
            signal.signal(number, preempt)
            sys.settrace(trace)
            try:
                optimizer.step()
                break
            except SystemExit:
                pass
            finally:
                sys.settrace(tracer)
            outcomes.add(is_whole := seen[-1][1] == end[1])
            assert_same([seen.pop(), everything(optimizer)], [end if is_whole else start] * 2)
        assert signal.getsignal(number) is preempt
    finally:
        signal.signal(number, before)
    assert (outcomes, seen) == ({False, True}, [])


@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
def test_a_step_with_little_memory_is_whole_or_absent():
    script = Path(__file__).with_name("capped_steps.py")
    # Freed blocks then go back to the system, so that the limit holds.
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "131072", "OMP_NUM_THREADS": "1"}
    done = subprocess.run([sys.executable, script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for kind, outcomes in json.loads(done.stdout).items():
        assert set(outcomes) == {"absent", "whole"}, kind


def test_a_load_borrows_the_checkpoint_and_a_step_leaves_it_as_it_was():
    saved = copy.deepcopy(train(hybrid(), [0]).state_dict())
    before, optimizer = copy.deepcopy(saved), hybrid()
    optimizer.load_state_dict(saved)
    loaded = optimizer.state[params_of(optimizer)[0]]["momentum_buffer"]
    assert loaded.data_ptr() == saved["state"][0]["momentum_buffer"].data_ptr()
    train(optimizer, [1])
    assert_same(saved["state"], before["state"])


def test_state_loaded_from_a_live_optimizer_does_not_follow_it():
    original, other = train(hybrid(), [0]), hybrid()
    other.load_state_dict(original.state_dict())
    before = snapshot(other)
    train(original, [1])
    assert_same(snapshot(other), before)


def python_calls(action):
    calls = itertools.count()
    sys.setprofile(lambda *_: next(calls))
    try:
        action()
    finally:
        sys.setprofile(None)
    return next(calls)


@pytest.mark.filterwarnings("ignore:MuonAdamW skipped")
def test_the_work_grows_with_the_number_of_groups_and_of_nonfinite_gradients():
    def calls(count):
        model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(count)))
        overrides = {layer: {"lr": 0.9**at} for at, layer in enumerate(model)}
        overrides |= {f"{at}.bias": {"eps": 1e-6} for at in range(count)}

        def run():
            optimizer = MuonAdamW.from_model(model, overrides=overrides)
            optimizer.reroute(model)
            optimizer.load_state_dict(train(optimizer, [0]).state_dict())
            for p in model.parameters():
                p.grad.fill_(torch.nan)
            optimizer.step()

        return python_calls(run)

    assert calls(200) < 10.5 * calls(20)


@pytest.mark.skipif(sys.platform == "win32", reason="needs faulthandler.register")
def test_a_native_handler_over_a_python_one_survives_a_step(tmp_path):
    seen = []
    before = signal.signal(signal.SIGUSR1, lambda *_: seen.append(1))
    with open(tmp_path / "dump", "w") as dump:
        faulthandler.register(signal.SIGUSR1, dump, chain=True)
        train(hybrid(), [0])
        signal.raise_signal(signal.SIGUSR1)
        faulthandler.unregister(signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, before)
    assert seen == [1]
    assert "most recent call first" in (tmp_path / "dump").read_text()


def test_a_read_only_parameter_is_refused_before_anything_is_written(backend):
    with torch.inference_mode():
        strided = torch.zeros(8, 8)[:, ::2]
        strided.grad = torch.ones(8, 4)
    optimizer = hybrid(ns_backend=backend)
    give_gradients(optimizer)
    optimizer.add_param_group({"params": strided, "algorithm": "adamw"})
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match="inference_mode"):
        optimizer.step()
    assert_same(snapshot(optimizer), before)
