"""The meeting before a shared step, beside back ends and GPUs that the tests cannot have."""

from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from muon_adamw.distributed import rendezvous
from muon_adamw.distributed.rendezvous import ALL_CAME, SOME_DID_NOT

GPU = torch.device("cuda", 1)


def rank_of(size, store, name="nccl"):
    group = mock.Mock(**{"size.return_value": size, "get_group_store.return_value": store})
    group._get_backend().name.return_value = name
    group._get_backend()._get_sequence_number_for_group.return_value = 7
    return group


@pytest.mark.parametrize("name", ["nccl", "nccl2"])  # PyTorch 2.16 gives NCCL the second.
def test_ranks_meet_on_any_back_end_that_counts_its_collectives(name):
    group = rank_of(1, dist.HashStore(), name)
    assert rendezvous.rendezvous(group, GPU) == ALL_CAME
    group._get_backend()._get_sequence_number_for_group.side_effect = RuntimeError
    assert rendezvous.rendezvous(group, GPU) == SOME_DID_NOT


@pytest.mark.parametrize(("is_idle", "outcome"), [(False, ALL_CAME), (True, SOME_DID_NOT)])
def test_a_rank_is_not_late_while_the_gpu_waits_for_its_gradients(monkeypatch, is_idle, outcome):
    store, stream = dist.HashStore(), mock.Mock(**{"query.return_value": is_idle})
    stream.synchronize = lambda: rendezvous.rendezvous(rank_of(2, store), GPU)  # The slow rank.
    monkeypatch.setattr(torch.accelerator, "current_stream", {GPU: stream}.get)
    monkeypatch.setattr(rendezvous, "PATIENCE", timedelta(milliseconds=10))
    assert rendezvous.rendezvous(rank_of(2, store), GPU) == outcome
