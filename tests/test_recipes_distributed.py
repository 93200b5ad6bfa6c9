"""QKClip and adopt_state on two real ranks, against one process that sees both batches."""

import muon
import pytest
import torch
import torch.distributed as dist
from attention_models import TinyModel, clip_of, softmax_maxima, stacked, tokens
from processes import run_on_ranks
from torch.nn.parallel import DistributedDataParallel

from muon_adamw import MuonAdamW


def train(model, clip, ranks):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    clip.attach(optimizer)
    for step in range(3):
        optimizer.zero_grad()
        for micro_batch in range(2):
            model(torch.cat([tokens(100 * step + 10 * micro_batch + r) for r in ranks])).backward()
        optimizer.step()
    return outcome(model, clip)


def clip_without_backward(model, clip, ranks):
    model(torch.cat([tokens(rank) for rank in ranks]))
    assert clip.apply() > 0
    return outcome(model, clip)


def outcome(model, clip):
    weights = [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]
    return [weight.detach() for weight in weights], stacked(clip), list(clip.max_logits)


def shard(model, **options):
    from torch.distributed.fsdp import fully_shard

    # 45 rows over two ranks: uneven shards, cut through the middle of a head.
    mesh = dist.init_device_mesh("cpu", (2,))
    for module in [*model.blocks, model]:
        fully_shard(module, mesh=mesh, **options)
    return model


def adopted_momenta():
    """muon-optimizer's distributed class keeps each momentum on one rank only."""
    weights = [torch.nn.Parameter(torch.zeros(4, 4)) for _ in range(4)]
    for index, weight in enumerate(weights):
        weight.grad = torch.full((4, 4), index + 1.0)
    old = muon.Muon(weights)
    old.step()
    optimizer = MuonAdamW([{"params": weights, "algorithm": "muon"}], lr_scale="original")
    optimizer.adopt_state(old)
    return torch.stack([optimizer.state[weight]["momentum_buffer"] for weight in weights])


def scenarios():
    rank = [dist.get_rank()]
    results = {"adopted": adopted_momenta()}
    model = DistributedDataParallel(TinyModel())
    results["ddp"] = train(model, clip_of(model), rank)
    model = shard(TinyModel())
    results["fsdp2"] = train(model, clip_of(model), rank)
    model = TinyModel()
    clip = clip_of(model)
    results["fsdp2-afterwards"] = train(shard(model), clip, rank)
    model = shard(TinyModel(), reshard_after_forward=False)
    results["gathered"] = clip_without_backward(model, clip_of(model), rank)
    alone, _ = dist.new_subgroups(group_size=1)
    model = DistributedDataParallel(TinyModel(), process_group=alone)
    results["subgroup"] = train(model, clip_of(model), rank)
    return results


@pytest.fixture(scope="module")
def results():
    return run_on_ranks(scenarios)


def assert_matches_one_process(result, run, ranks):
    model = TinyModel()
    expected = run(model, clip_of(model), ranks)
    # Unclipped, this model's logits pass 1.
    assert softmax_maxima(model, tokens(0)).max() < 0.6
    torch.testing.assert_close(result[:2], expected[:2])
    assert result[2] == expected[2]


@pytest.mark.parametrize("name", ["ddp", "fsdp2", "fsdp2-afterwards"])
def test_ranks_clip_by_the_largest_logit_of_any_rank(results, name):
    assert_matches_one_process(results[0][name], train, [0, 1])
    torch.testing.assert_close(results[0][name][:2], results[1][name][:2], rtol=0, atol=0)


def test_weights_that_fsdp2_holds_gathered_are_clipped_in_their_shards(results):
    assert_matches_one_process(results[0]["gathered"], clip_without_backward, [0, 1])


@pytest.mark.parametrize("rank", [0, 1])
def test_ddps_own_group_is_used(results, rank):
    assert_matches_one_process(results[rank]["subgroup"], train, [rank])


@pytest.mark.parametrize("rank", [0, 1])
def test_every_rank_adopts_the_momentum_that_one_rank_held(results, rank):
    expected = torch.arange(1.0, 5.0).view(4, 1, 1).expand(4, 4, 4)
    torch.testing.assert_close(results[rank]["adopted"], expected)
