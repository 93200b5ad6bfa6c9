"""Ranks on simulated GPUs, whose collectives take only what NCCL would."""

import copy
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from attention_models import Attention
from benchmarks.rank_counts import like_nccl
from benchmarks.simulated_device import SimulatedCuda
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from muon_adamw import MuonAdamW, RankMismatchError
from muon_adamw.qk_clip.rescale import rescale

from .common import EXACT, assert_to_rounding, noise, on_ranks, spread
from .faults import is_last_rank

OPTIONS = EXACT | {"lr_scale": "graft_adamw", "normuon_beta2": 0.9, "track_updates": True}


def on_simulated_gpus(scenario):
    return on_ranks(2)(scenario) if SimulatedCuda.is_available() else scenario


@contextmanager
def nccl_on(device):
    with like_nccl(), SimulatedCuda(nccl=device) as gpu:
        yield gpu


def step_twice(shape, place, **options):
    """The weight and the optimizer. `place` puts a whole tensor where it belongs."""
    weight = nn.Parameter(place(noise(shape, 0)))
    optimizer = MuonAdamW([{"params": [weight], "algorithm": "muon"}], **OPTIONS, **options)
    for seed in (1, 2):
        weight.grad = place(noise(shape, seed))
        optimizer.step()
    return weight, optimizer


@on_simulated_gpus
def replicas_use_their_own_gpu_and_not_the_current_one():
    device, view = f"cuda:{1 + dist.get_rank()}", {"muon_shape": (3, 4, 5)}
    expected, _ = step_twice((12, 5), torch.clone, **view)
    with nccl_on(device) as gpu:
        weight, optimizer = step_twice(
            (12, 5), lambda tensor: tensor.to(device), process_group=dist.group.WORLD, **view
        )
        assert_to_rounding(weight.cpu(), expected)
        with gpu.counting() as counts:
            optimizer.step()
        assert len(counts.waits) == 1

        optimizer.param_groups[0]["lr"] *= 1 + is_last_rank()
        with pytest.raises(RankMismatchError, match=r"lr: 0\.02 on rank 0, but 0\.04"):
            optimizer.step()
        optimizer.param_groups[0]["lr"] = 0.02
        weight.grad[0].mul_(torch.nan if is_last_rank() else 1)
        with pytest.warns(RuntimeWarning, match="parameter 0"):
            optimizer.step()


@on_simulated_gpus
def offloaded_shards_are_orthogonalised_on_the_gpu():
    alone, _ = dist.new_subgroups(group_size=1)
    for group, placement, shape in [
        (dist.group.WORLD, Shard(0), (8, 5)),
        (dist.group.WORLD, Shard(0), (4, 6, 5)),  # Each expert lies on one rank.
        (dist.group.WORLD, Replicate(), (8, 5)),
        (alone, Shard(0), (8, 5)),
    ]:
        host, cuda = (DeviceMesh.from_group(group, kind) for kind in ("cpu", "cuda"))

        def offloaded(tensor, host=host, cuda=cuda, placements=(placement,)):
            shard = spread(tensor, host, placements).to_local()
            return DTensor.from_local(shard, cuda, placements).cpu()

        expected, _ = step_twice(shape, torch.clone, muon_shape=shape)
        with nccl_on("cuda:0") as gpu, gpu.counting() as counts:
            weight, _ = step_twice(shape, offloaded, muon_shape=shape)
        assert weight.to_local().is_cpu
        assert_to_rounding(
            weight.to_local(), spread(expected.detach(), host, [placement]).to_local()
        )
        is_owner = [None] * group.size()
        dist.all_gather_object(is_owner, bool(counts.flops_by_dtype), group)
        assert sum(is_owner) == (1 if shape == (8, 5) and placement.is_shard() else group.size())


@on_simulated_gpus
def qk_clip_rescales_offloaded_shards():
    host, cuda = (DeviceMesh.from_group(dist.group.WORLD, kind) for kind in ("cpu", "cuda"))
    attention, gamma = Attention(), torch.tensor([1.0, 0.25, 1.0])
    twin = copy.deepcopy(attention)
    rescale(twin.layout(), gamma, None)
    with nccl_on("cuda:0"):
        for name, whole in list(attention.qkv.named_parameters()):
            shard = spread(whole.detach(), host, [Shard(0)]).to_local()
            sharded = DTensor.from_local(
                shard, cuda, [Shard(0)], shape=whole.shape, stride=whole.stride()
            )
            setattr(attention.qkv, name, nn.Parameter(sharded.cpu()))
        rescale(attention.layout(), gamma, None)
    expected = spread(twin.qkv.weight.detach(), host, [Shard(0)]).to_local()
    assert torch.equal(attention.qkv.weight.to_local(), expected)
