"""Checkpoints are complete, and load wherever the model does."""

import copy
import functools
import io
import itertools
import tempfile
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard
from torch.nn.parallel import DistributedDataParallel

from muon_adamw import AutoMuonAdamW, MuonAdamW

from .common import EXACT, assert_to_rounding, give_noise, mesh_of, noise, on_ranks, whole
from .models import network, sharded, train
from .updates import hybrid


@contextmanager
def shared_folder():
    with tempfile.TemporaryDirectory() as own:
        dist.broadcast_object_list(names := [own])
        yield names[0]
        dist.barrier()


def reloaded(checkpoint):
    torch.save(checkpoint, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=True)


def build(mesh=None, **options):
    """A model with a parameter that never gets a gradient, and its optimizer."""
    model = network()
    model[3].unused = nn.Parameter(torch.ones(3, dtype=torch.float64))
    model = model if mesh is None else sharded(model, mesh)
    return model, MuonAdamW.from_model(model, normuon_beta2=0.9, **options)


def states(model, optimizer, options=None):
    both = get_state_dict(model, optimizer, options=options)
    return dict(zip(("model_state_dict", "optim_state_dict"), both, strict=True))


def resume(folder, mesh, options, layout=None, **loading):
    model, optimizer = build(mesh, **options)
    dcp.load(loaded := states(model, optimizer, layout), checkpoint_id=folder, **loading)
    set_state_dict(model, optimizer, **loaded, options=layout)
    train(model, optimizer, range(2, 4))
    assert optimizer.report().groups[0].steps == 4
    return list(model.parameters())


@functools.cache
def uninterrupted():
    model, optimizer = build(**EXACT)
    train(model, optimizer, range(4))
    return list(model.parameters())


def assert_as_if_uninterrupted(params):
    for p, expected in zip(params, uninterrupted(), strict=True):
        assert_to_rounding(p, expected)


@on_ranks(3, 4)
def a_sharded_checkpoint_resumes_on_fewer_ranks_and_in_one_process():
    model, optimizer = build(mesh_of(), **EXACT)
    train(model, optimizer, range(2))
    pair = DeviceMesh("cpu", [0, 1])
    with shared_folder() as folder:
        dcp.save(states(model, optimizer), checkpoint_id=folder)
        assert model[3].unused not in optimizer.state
        assert_as_if_uninterrupted(resume(folder, None, EXACT, no_dist=True))
        if dist.get_rank() < 2:
            assert_as_if_uninterrupted(resume(folder, pair, EXACT, process_group=pair.get_group()))


@on_ranks(2)
def a_sharded_resume_is_bit_identical():
    for layout in (None, StateDictOptions(flatten_optimizer_state_dict=True)):
        model, optimizer = build(mesh_of())
        train(model, optimizer, range(2))
        with shared_folder() as folder:
            dcp.save(states(model, optimizer, layout), checkpoint_id=folder)
            resumed = resume(folder, mesh_of(), {}, layout)
        train(model, optimizer, range(2, 4))
        for p, expected in zip(resumed, model.parameters(), strict=True):
            assert torch.equal(whole(p), whole(expected))


@on_ranks(3)
def a_full_checkpoint_is_broadcast_from_rank_0():
    model, optimizer = build(mesh_of(), **EXACT)
    train(model, optimizer, range(2))
    full = states(model, optimizer, StateDictOptions(full_state_dict=True, cpu_offload=True))
    model, optimizer = build(mesh_of(), **EXACT)
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(model, full["model_state_dict"], options=options)
    set_optimizer_state_dict(model, optimizer, reloaded(full["optim_state_dict"]), options=options)
    train(model, optimizer, range(2, 4))
    assert_as_if_uninterrupted(model.parameters())


@on_ranks(3)
def one_process_s_checkpoint_loads_into_shards():
    twin, alone = build(**EXACT)
    train(twin, alone, range(2))
    model = sharded(build()[0], mesh_of())
    optimizer = MuonAdamW.from_model(model, **EXACT)
    full = StateDictOptions(full_state_dict=True)
    set_model_state_dict(model, twin.state_dict(), options=full)
    optimizer.load_state_dict(reloaded(alone.state_dict()))
    train(model, optimizer, range(2, 4))
    assert_as_if_uninterrupted(model.parameters())


@on_ranks(2)
def a_rank_s_own_shards_load_only_where_they_fit():
    params, optimizer = hybrid((mesh_of(), [Shard(0)]))
    give_noise(params, 0)
    optimizer.step()
    saved = reloaded(optimizer.state_dict())
    twins, fresh = hybrid((mesh_of(), [Shard(0)]))
    fresh.load_state_dict(saved)
    assert torch.equal(whole(fresh.state[twins[0]]["momentum_buffer"]), whole(params[0].grad))
    _, alone = hybrid((None, None))
    with pytest.raises(ValueError, match=r"torch\.distributed\.checkpoint"):
        alone.load_state_dict(saved)
    assert not alone.state


@on_ranks(2, 3)
def any_rank_s_checkpoint_is_complete_under_ddp():
    model = DistributedDataParallel(network())
    optimizer = MuonAdamW.from_model(model, normuon_beta2=0.9, **EXACT)
    train(model, optimizer, range(2))
    resumed = network()
    resumed.load_state_dict(model.module.state_dict())
    alone = MuonAdamW.from_model(resumed, **EXACT)
    alone.load_state_dict(reloaded(optimizer.state_dict()))
    train(resumed, alone, range(2, 4))
    train(model, optimizer, range(2, 4))
    for p, expected in zip(resumed.parameters(), model.parameters(), strict=True):
        assert_to_rounding(p, expected)


def _stage(layers):
    """Some layers of one model, under the names that they have in all of it."""
    torch.manual_seed(0)
    model = nn.ModuleDict({f"layer_{at}": nn.Linear(4 + at, 5 + at) for at in range(3)}).double()
    return nn.ModuleDict({f"layer_{at}": model[f"layer_{at}"] for at in layers})


def _step(model, optimizer, seed):
    for p in model.parameters():
        p.grad = noise(p.shape, seed)
    optimizer.step()


@on_ranks(2)
def flattened_state_moves_between_one_pipeline_stage_and_two():
    flattened = StateDictOptions(flatten_optimizer_state_dict=True)
    splits = [[1, 2] if dist.get_rank() else [0], [0, 1, 2]]
    options = EXACT | {"overrides": {"*.weight": "muon"}}
    builders = [
        lambda model: MuonAdamW.from_model(model, **options),
        lambda model: AutoMuonAdamW(model.parameters(), model=model, **options),
    ]
    for build, (before, after) in itertools.product(builders, (splits, splits[::-1])):
        saving, expected = _stage(before), _stage(after)
        _step(saving, optimizer := build(saving), 0)
        _step(expected, uninterrupted := build(expected), 0)
        weights = copy.deepcopy(expected.state_dict())
        _step(expected, uninterrupted, 1)
        with shared_folder() as folder:
            dcp.save(states(saving, optimizer, flattened), checkpoint_id=folder)
            for uses_our_reader in (False, True):
                optimizer = build(model := _stage(after))
                if uses_our_reader:
                    model.load_state_dict(weights)
                    optimizer.load_distributed_checkpoint(model, folder, "optim_state_dict")
                else:
                    dcp.load(loaded := states(model, optimizer, flattened), checkpoint_id=folder)
                    set_state_dict(model, optimizer, **loaded, options=flattened)
                _step(model, optimizer, 1)
                for p, twin in zip(model.parameters(), expected.parameters(), strict=True):
                    assert_to_rounding(p, twin)
