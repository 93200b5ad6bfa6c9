"""Routing through the wrappers of distributed training, in a group of one."""

import pytest
import torch
import torch.distributed as dist
from tiny_models import tiny
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel

from muon_adamw import MuonAdamW, RoutingError, audit, route


@pytest.fixture(autouse=True)
def _group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def shard(model):
    mesh = init_device_mesh("cpu", (1,))
    fully_shard(model.model.layers[0], mesh=mesh)
    return fully_shard(model, mesh=mesh)


@pytest.mark.parametrize("wrap", [DistributedDataParallel, shard])
def test_routing_is_unchanged(wrap):
    model = tiny("gpt_oss")
    expected = route(model).to_dict()
    assert route(wrap(model)).to_dict() == expected


def test_an_optimizer_built_before_sharding_fails_the_audit():
    model = tiny("llama")
    optimizer = MuonAdamW.from_model(model)
    with pytest.raises(RoutingError, match=r"no longer in the model.*reroute"):
        audit(shard(model), optimizer)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("use_orig_params", [False, True])
def test_fsdp1_is_refused(use_orig_params):
    model = FullyShardedDataParallel(
        tiny("llama"), device_id=torch.device("cpu"), use_orig_params=use_orig_params
    )
    with pytest.raises(RoutingError, match=r"FSDP1.*fully_shard"):
        route(model)
