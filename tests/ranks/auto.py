"""`AutoMuonAdamW` on several ranks trains as it does in one process."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from muon_adamw import AutoMuonAdamW

from .checkpoints import reloaded
from .common import EXACT, assert_to_rounding, mesh_of, on_ranks
from .models import network, sharded, train


def assert_as_alone(model, steps):
    alone = network()
    train(alone, AutoMuonAdamW(alone.parameters(), **EXACT), range(steps))
    for p, expected in zip(model.parameters(), alone.parameters(), strict=True):
        assert_to_rounding(p, expected)


@on_ranks(2, 3)
def the_automatic_optimizer_under_fsdp2_and_ddp():
    replicas = DistributedDataParallel(network())
    for model, options in (sharded(network(), mesh_of()), {}), (replicas, {"model": replicas}):
        optimizer = AutoMuonAdamW(model.parameters(), track_updates=True, **EXACT, **options)
        train(model, optimizer, range(3))
        assert [group.algorithm for group in optimizer.report().groups] == ["muon", "adamw"]
        assert (optimizer.process_group is not None) == (model is replicas)
        assert_as_alone(model, 3)


@on_ranks(3)
def the_automatic_optimizer_under_zero_redundancy_optimizer_resumes():
    model = DistributedDataParallel(network())
    first, second = (
        ZeroRedundancyOptimizer(model.parameters(), AutoMuonAdamW, **EXACT) for _ in range(2)
    )
    train(model, first, range(2))
    first.consolidate_state_dict()
    dist.broadcast_object_list(saved := [first.state_dict() if dist.get_rank() == 0 else None])
    second.load_state_dict(reloaded(saved[0]))
    train(model, second, range(2, 4))
    assert_as_alone(model, 4)


@on_ranks(2)
def adamws_checkpoint_under_zero_redundancy_optimizer_needs_reset_muon():
    model = DistributedDataParallel(network())
    old = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01)
    train(model, old, range(1))
    old.consolidate_state_dict()
    dist.broadcast_object_list(saved := [old.state_dict() if dist.get_rank() == 0 else None])
    refusing, accepting = (
        ZeroRedundancyOptimizer(model.parameters(), AutoMuonAdamW, reset_muon=reset)
        for reset in (False, True)
    )
    for optimizer in (refusing, accepting):
        optimizer.load_state_dict(reloaded(saved[0]))
    with pytest.raises(ValueError, match="reset_muon=True"):
        refusing.optim.step()
    train(model, accepting, range(1, 2))
    assert any("momentum_buffer" in state for state in accepting.optim.state.values())
