"""What goes wrong on one rank is handled on all, and changes nothing."""

import copy
import pickle
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor, Partial, Shard

from muon_adamw import MuonAdamW, NonFiniteGradientError, RankMismatchError, RoutingError

from .common import EXACT, give_noise, mesh_of, noise, on_ranks, parameter, whole
from .updates import hybrid, sharded_and_replicated


def is_last_rank():
    return dist.get_rank() == dist.get_world_size() - 1


def shard_of(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


@contextmanager
def nothing_changes(params, optimizer):
    def snapshot():
        state = [value for p in params for value in optimizer.state.get(p, {}).values()]
        return [shard_of(tensor.detach()).clone() for tensor in params + state]

    before = snapshot()
    yield
    torch.testing.assert_close(snapshot(), before, rtol=0, atol=0)


def started(**options):
    """For each way of sharing, an optimizer that has taken a step and has fresh gradients."""
    for place, settings in sharded_and_replicated():
        params, optimizer = hybrid(place, **EXACT, **settings, **options)
        give_noise(params, 0)
        optimizer.step()
        give_noise(params, 1)
        yield params, optimizer


@on_ranks(2, 3)
def a_nan_on_one_rank_skips_the_step_on_all():
    for params, optimizer in started():
        for at, label in ((1, "group 0, parameter 1"), (5, "group 1, parameter 2")):
            give_noise(params, 1)
            if is_last_rank():
                shard_of(params[at].grad)[0] = torch.nan
            with nothing_changes(params, optimizer), pytest.warns(RuntimeWarning, match=label):
                optimizer.step()
        assert [group.nonfinite for group in optimizer.report().groups] == [1, 1]
        give_noise(params, 1)
        optimizer.step()
        assert (optimizer.skipped_steps, optimizer.report().groups[0].steps) == (2, 2)
    for params, optimizer in started(on_nonfinite="raise"):
        if is_last_rank():
            shard_of(params[0].grad)[0] = torch.inf
        with nothing_changes(params, optimizer), pytest.raises(NonFiniteGradientError):
            optimizer.step()


@on_ranks(4)
def a_nan_crosses_meshes_that_are_smaller_than_the_job():
    grid = mesh_of(2, 2)
    params = [parameter(noise((4, 4), 0), grid[name], [Shard(0)]) for name in ("outer", "inner")]
    optimizer = MuonAdamW([{"params": params, "algorithm": "muon"}])
    give_noise(params, 0)
    if is_last_rank():
        params[0].grad.to_local()[0] = torch.nan
    with nothing_changes(params, optimizer), pytest.warns(RuntimeWarning, match="parameter 0"):
        optimizer.step()


def _drop_one_gradient(params, optimizer):
    params[1].grad = None


def _change_the_rate(params, optimizer):
    optimizer.param_groups[1]["lr"] *= 2


def _add_a_group(params, optimizer):
    optimizer.add_param_group({"params": [parameter(noise(3, 0))], "algorithm": "adamw"})


def _swap_two_parameters(params, optimizer):
    optimizer.param_groups[0]["params"][:2] = params[1::-1]


@on_ranks(2, 3)
def ranks_that_differ_get_an_error_that_says_how():
    for change, message in [
        (
            _drop_one_gradient,
            r"parameter 1: .*with a gradient.* on rank 0, but .*without a gradient",
        ),
        (lambda _, optimizer: optimizer.zero_grad(), "without a gradient"),
        (_change_the_rate, "group 1, lr: 0.02 on rank 0, but 0.04"),
        (_add_a_group, "the number of groups: 2 on rank 0, but 3"),
        (_swap_two_parameters, r"parameter 0: .*\(48, 40\).* but .*\(40, 96\)"),
    ]:
        for params, optimizer in started():
            if is_last_rank():
                change(params, optimizer)
            with (
                nothing_changes(params, optimizer),
                pytest.raises(RankMismatchError, match=message),
            ):
                optimizer.step()


@on_ranks(3)
def an_error_on_one_rank_is_raised_on_all_and_training_can_go_on():
    for params, optimizer in started():
        if is_last_rank():
            params[5].grad = params[5].grad.to_sparse()
        with (
            nothing_changes(params, optimizer),
            pytest.raises(RuntimeError, match="sparse") as caught,
        ):
            optimizer.step()
        assert is_last_rank() or "rank 2 failed" in str(caught.value)
        give_noise(params, 1)
        optimizer.step()
        assert optimizer.report().groups[0].steps == 2


@on_ranks(2)
def replicas_with_different_gradients_are_refused():
    params, optimizer = hybrid((None, None), process_group=dist.group.WORLD)
    give_noise(params, dist.get_rank())
    with nothing_changes(params, optimizer), pytest.raises(RankMismatchError, match="average"):
        optimizer.step()


@on_ranks(2)
def plain_tensors_beside_sharded_ones_may_differ_by_rank():
    shared, own = parameter(noise((4, 4), 0), mesh_of(), [Shard(0)]), parameter(noise((3, 5), 0))
    optimizer = MuonAdamW([{"params": [shared, own], "algorithm": "muon"}], track_updates=True)
    give_noise([shared, own] if is_last_rank() else [shared], 0)
    optimizer.step()
    assert torch.equal(own, noise((3, 5), 0)) != is_last_rank()
    assert not torch.equal(whole(shared), noise((4, 4), 0))


@on_ranks(2)
def layouts_that_cannot_work_are_refused():
    def build(p):
        return MuonAdamW([{"params": [p], "algorithm": "muon"}])

    with pytest.raises(ValueError, match="redistribute it to Shard or Replicate"):
        build(nn.Parameter(DTensor.from_local(noise((4, 4), 0), mesh_of(), [Partial()])))
    with pytest.raises(TypeError, match="is no process group"):
        hybrid((None, None), process_group=mesh_of())

    rows = noise((3 if is_last_rank() else 1, 4), 0)
    lopsided = DTensor.from_local(rows, mesh_of(), [Shard(0)], shape=(4, 4), stride=(4, 1))
    p = nn.Parameter(lopsided)
    p.grad = lopsided.clone()
    with pytest.raises(ValueError, match=r"placements give \(2, 4\)"):
        build(p).step()

    for keeps_parameters in (False, True):
        flat = FullyShardedDataParallel(
            nn.Linear(4, 4), device_id=torch.device("cpu"), use_orig_params=keeps_parameters
        )
        with pytest.raises(ValueError, match=r"FSDP1.*fully_shard"):
            build(next(flat.parameters()))
        with pytest.raises(RoutingError, match=r"FSDP1.*fully_shard"):
            MuonAdamW.from_model(flat)


@on_ranks(2)
def an_optimizer_built_before_sharding_does_not_idle_in_silence():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    routed = MuonAdamW.from_model(model)
    by_hand = MuonAdamW([{"params": [model[0].weight], "algorithm": "muon"}])
    fully_shard(model, mesh=mesh_of())
    model(torch.ones(4)).sum().backward()
    with pytest.raises(RoutingError, match=r"fully_shard.*reroute"):
        routed.step()
    with pytest.warns(RuntimeWarning, match="build the optimizer after"):
        by_hand.step()


@on_ranks(2)
def a_copy_keeps_the_process_group_and_a_pickle_drops_it():
    _, optimizer = hybrid((None, None), process_group=dist.group.WORLD)
    assert copy.deepcopy(optimizer).process_group is dist.group.WORLD
    assert pickle.loads(pickle.dumps(optimizer)).process_group is None
