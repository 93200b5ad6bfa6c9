"""MuonAdamW among the rest of PyTorch, and among threads, signals and forks."""

import gc
import multiprocessing
import os
import signal
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from runs import (
    adamw,
    assert_same,
    give_gradients,
    hybrid,
    muon,
    parameter,
    params_of,
    snapshot,
    train,
    update_of,
)
from torch.optim import lr_scheduler as schedulers

from muon_adamw import MuonAdamW
from muon_adamw.backends import adamw as adamw_side
from muon_adamw.optimizer.keywords import GroupOptions

SCHEDULES = {
    "lambda": lambda o: schedulers.LambdaLR(o, lambda step: 1 / (1 + step)),
    "warm-up, cosine": lambda o: schedulers.SequentialLR(
        o, [schedulers.LinearLR(o, 0.1, total_iters=2), schedulers.CosineAnnealingLR(o, 5)], [2]
    ),
    "restarts": lambda o: schedulers.CosineAnnealingWarmRestarts(o, 3),
    "one cycle": lambda o: schedulers.OneCycleLR(o, [0.1, 0.01], total_steps=8),
    "cyclic": lambda o: schedulers.CyclicLR(o, 0.001, 0.1, step_size_up=2),
}


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("as_tensor", [False, True])
def test_a_schedule_reaches_both_sides(backend, schedule, as_tensor):
    scheduled, by_hand = hybrid(ns_backend=backend), hybrid(ns_backend=backend)
    for group, lr in zip(scheduled.param_groups, (0.03, 0.004), strict=True):
        group["lr"] = torch.tensor(lr) if as_tensor else lr
    scheduler, seen = SCHEDULES[schedule](scheduled), set()
    for step in range(6):
        for source, target in zip(scheduled.param_groups, by_hand.param_groups, strict=True):
            mu = source["betas"][0] if "cycl" in schedule else 0.95
            target.update(lr=float(source["lr"]), betas=source["betas"], momentum=mu)
            seen.add(target["lr"])
        train(scheduled, [step])
        train(by_hand, [step])
        scheduler.step()
    assert len(seen) > 2
    torch.testing.assert_close(snapshot(scheduled), snapshot(by_hand))


def test_closure_and_hooks_run_once_in_order(device):
    optimizer, calls = hybrid(), []
    optimizer.register_step_pre_hook(lambda *_: calls.append("pre"))
    optimizer.register_step_post_hook(lambda *_: calls.append(len(optimizer.state)))

    def closure():
        calls.append("closure")
        sum(p.sum() for p in params_of(optimizer)).backward()
        return 7

    with torch.no_grad():
        assert optimizer.step(closure=closure) == 7
    assert calls == ["pre", "closure", 5]


def test_an_added_group_takes_the_defaults_and_trains(backend):
    optimizer, late = train(hybrid(ns_backend=backend), [0]), parameter(6, 9)
    start = late.detach().clone()
    optimizer.add_param_group({"params": late, "algorithm": "muon", "weight_decay": 0.0})
    train(optimizer, [1])
    expected = start - 0.02 * update_of(late.grad, lr_scale="match_rms_adamw", ns_backend=backend)
    torch.testing.assert_close(late.detach(), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("at", [0, 3])
def test_autograd_notices_that_weights_changed(backend, at):
    optimizer = hybrid(ns_backend=backend)
    loss = params_of(optimizer)[at].square().sum()
    train(optimizer, [0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_step_draws_no_random_numbers_and_keeps_no_gradient(backend):
    optimizer = hybrid(ns_backend=backend)
    give_gradients(optimizer)
    gradients = [weakref.ref(p.grad) for p in params_of(optimizer)]
    before = torch.get_rng_state()
    gc.disable()
    try:
        optimizer.step()
        optimizer.zero_grad()
        assert not any(alive() is not None for alive in gradients)
    finally:
        gc.enable()
    assert torch.equal(torch.get_rng_state(), before)


def test_state_made_in_inference_mode_can_be_stepped_outside_it(backend):
    optimizer = hybrid(torch.bfloat16, ns_backend=backend, master_weights=True)
    with torch.inference_mode():
        train(optimizer, [0])
    expected = train(hybrid(torch.bfloat16, ns_backend=backend, master_weights=True), [0, 1])
    assert_same(snapshot(train(optimizer, [1])), snapshot(expected))


def test_a_compiled_step_breaks_the_graph_cleanly(backend):
    compiled, eager = hybrid(ns_backend=backend), hybrid(ns_backend=backend)
    step = torch.compile(compiled.step, backend="eager")
    for seed in range(2):
        give_gradients(compiled, seed)
        step()
    assert_same(snapshot(compiled), snapshot(train(eager, range(2))))


def test_two_optimizers_step_in_two_threads():
    def build():
        torch.manual_seed(0)
        return MuonAdamW([muon(parameter(150, 300), parameter(64, 64)), adamw(parameter(500))])

    expected = snapshot(train(build(), range(10)))
    with ThreadPoolExecutor(2) as pool:
        for optimizer in pool.map(lambda each: train(each, range(10)), [build(), build()]):
            assert_same(snapshot(optimizer), expected)


def between_the_sides(monkeypatch, action):
    step = adamw_side._step
    monkeypatch.setattr(adamw_side, "_step", lambda *arguments: (action(), step(*arguments))[1])


def test_a_second_step_at_once_is_refused(monkeypatch):
    optimizer = hybrid()

    def step_again():
        with ThreadPoolExecutor(1) as pool, pytest.raises(RuntimeError, match="already in a step"):
            pool.submit(optimizer.step).result()

    between_the_sides(monkeypatch, step_again)
    assert train(optimizer, [0]).report().groups[0].steps == 1


def test_ctrl_c_waits_for_the_end_of_the_step(monkeypatch):
    expected, optimizer = snapshot(train(hybrid(), [0])), hybrid()
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    between_the_sides(monkeypatch, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        train(optimizer, [0])
    assert signal.signal(signal.SIGINT, handler) is signal.default_int_handler
    assert_same(snapshot(optimizer), expected)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_threaded_steps_work_after_a_fork(threads):
    threads(2)
    weight = parameter(100, 200)
    optimizer = train(MuonAdamW([muon(weight)]), [0])
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe()
    child = context.Process(
        target=lambda: (optimizer.step(), sender.send(weight.tolist())), daemon=True
    )
    child.start()
    optimizer.step()
    assert receiver.poll(60)
    assert receiver.recv() == weight.tolist()
    child.join()


def test_the_typed_keywords_are_the_cores_options():
    kept_as = {"lr_scale", "muon_lr_scale"}
    assert set(GroupOptions.__annotations__) ^ kept_as | {"lr"} == set(hybrid().defaults)
