"""A fault on one rank is raised promptly on all, and nothing is written."""

import io
import os
import signal
import threading
import time
from contextlib import ExitStack, nullcontext
from itertools import islice
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from faults import STAGES, fault_at
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer

from muon_adamw import IncompleteStepError, MuonAdamW, RankMismatchError, route
from muon_adamw.backends import compiled
from muon_adamw.distributed.agreement import Agreement
from muon_adamw.distributed.exchange import Exchange

from .common import (
    EXACT,
    assert_same_on_all_ranks,
    assert_to_rounding,
    give_noise,
    noise,
    on_ranks,
    parameter,
)
from .faults import is_last_rank, nothing_changes, started
from .updates import hybrid, sharded_and_replicated


def fails_everywhere(params, optimizer, error):
    expected = error if is_last_rank() else RankMismatchError
    with nothing_changes(params, optimizer), pytest.raises(expected):
        optimizer.step()


def goes_on(params, optimizer):
    give_noise(params, 1)
    optimizer.step()
    assert optimizer.report().groups[0].steps == 2
    assert_same_on_all_ranks(params)


def out_of_memory(*_):
    raise MemoryError


@on_ranks(2, 3, 4, 5)
def a_fault_at_any_stage_of_one_rank_stops_all():
    faults = {
        MemoryError: out_of_memory,
        KeyboardInterrupt: lambda: signal.raise_signal(signal.SIGINT),
    }
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    for params, optimizer in started(normuon_beta2=0.9):
        for stage in STAGES:
            for error, fault in faults.items():
                with fault_at(stage, fault) if is_last_rank() else nullcontext():
                    fails_everywhere(params, optimizer, error)
        with (
            mock.patch.object(Exchange, "_apply", out_of_memory)
            if is_last_rank()
            else nullcontext()
        ):
            fails_everywhere(params, optimizer, MemoryError)
        goes_on(params, optimizer)
    signal.signal(signal.SIGINT, handler)


@on_ranks(2)
def state_that_is_a_gradient_on_one_rank_stops_all():
    for params, optimizer in started():
        state = optimizer.state[params[0]]
        momentum = state["momentum_buffer"]
        state["momentum_buffer"] = params[0].grad if is_last_rank() else momentum
        fails_everywhere(params, optimizer, ValueError)
        state["momentum_buffer"] = momentum
        goes_on(params, optimizer)


@on_ranks(2)
def a_signal_during_a_long_wait_for_the_others_stops_all():
    params, optimizer = next(started())
    handler = signal.signal(signal.SIGTERM, out_of_memory)
    dist.barrier()
    if is_last_rank():
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGTERM)).start()
        fails_everywhere(params, optimizer, MemoryError)
    else:
        with fault_at("scan", lambda: time.sleep(1.5)):
            fails_everywhere(params, optimizer, MemoryError)
    signal.signal(signal.SIGTERM, handler)
    goes_on(params, optimizer)


@on_ranks(2, 5)
def a_connection_that_is_lost_after_all_have_agreed_asks_for_a_checkpoint():
    for _, optimizer in started():
        closed = mock.Mock(side_effect=RuntimeError("closed"))
        lost = mock.patch.multiple(dist, all_to_all_single=closed, broadcast=closed)
        with lost, pytest.raises(IncompleteStepError, match="reload a checkpoint"):
            optimizer.step()


@on_ranks(2)
def zero_redundancy_optimizer_names_the_right_weight_and_saves_plain_values():
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(4)), nn.Linear(8, 2))
    optimizer = ZeroRedundancyOptimizer(route(model).param_groups, MuonAdamW, lr=0.01)
    give_noise(list(model.parameters()), 0)
    optimizer.step()
    model[3].weight.grad[0, 0] = torch.nan
    holds_it = model[3].weight in optimizer.optim.state
    message = r"this rank's part.*other ranks.*parameter '3\.weight'"
    with pytest.warns(RuntimeWarning, match=message) if holds_it else nullcontext():
        optimizer.step()
    optimizer.consolidate_state_dict()
    if dist.get_rank() == 0:
        torch.save(optimizer.state_dict(), file := io.BytesIO())
        assert len(torch.load(io.BytesIO(file.getvalue()), weights_only=True)["state"]) == 10


@on_ranks(2)
def a_checkpoint_that_only_one_rank_loads_is_refused():
    saved = next(islice(started(), 1, None))[1].state_dict()
    params, optimizer = hybrid((None, None), process_group=dist.group.WORLD)
    if is_last_rank():
        optimizer.load_state_dict(saved)
    give_noise(params, 0)
    with pytest.raises(RankMismatchError, match="at its start on rank 0, but under way or loaded"):
        optimizer.step()


@on_ranks(2)
def all_is_compiled_before_the_ranks_agree():
    def traced(function, **options):
        return compile_(function, backend="aot_eager", fullgraph=True, dynamic=False)

    def agree(*arguments):
        stack.enter_context(torch.compiler.set_stance("fail_on_recompile"))
        return agree_(*arguments)

    compile_, agree_ = torch.compile, Agreement.agree
    options = {"ns_backend": "torch", "ns_steps": 1, "lr_scale": "graft_adamw", **EXACT}
    for place, settings in sharded_and_replicated():
        params, twins = ([parameter(noise((6, 8), at), *p) for at in range(2)] for p in (place, ()))
        for each, more in (params, settings | {"ns_compile": True}), (twins, {}):
            optimizer = MuonAdamW([{"params": each, "algorithm": "muon"}], **options, **more)
            give_noise(each, 0)
            with (
                mock.patch.object(compiled, "DEVICES", {"cpu"}),
                mock.patch.object(torch, "compile", traced),
                mock.patch.object(Agreement, "agree", agree),
                ExitStack() as stack,
            ):
                optimizer.step()
        for p, twin in zip(params, twins, strict=True):
            assert_to_rounding(p, twin)
    assert compiled._warmed_up
