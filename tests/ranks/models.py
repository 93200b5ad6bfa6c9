"""Real models under PyTorch's wrappers train as they do in one process."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from muon_adamw import MuonAdamW, audit, route

from .common import (
    EXACT,
    assert_same_on_all_ranks,
    assert_to_rounding,
    counted_collectives,
    mesh_of,
    noise,
    on_ranks,
    whole,
)

BATCH = 12


def network():
    torch.manual_seed(0)
    layers = [nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 7), nn.LayerNorm(7), nn.Linear(7, 2)]
    return nn.Sequential(*layers).double()


def train(model, optimizer, steps, part=0, parts=1):
    for step in steps:
        inputs = noise((BATCH, 6), step).chunk(parts)[part]
        optimizer.zero_grad()
        (model(inputs) - inputs[:, :2]).square().mean().backward()
        optimizer.step()


def check_against_one_process(model, part, parts):
    twin = network()
    optimizer, alone = (MuonAdamW.from_model(m, track_updates=True, **EXACT) for m in (model, twin))
    train(model, optimizer, range(3), part, parts)
    train(twin, alone, range(3))
    for p, expected in zip(model.parameters(), twin.parameters(), strict=True):
        assert_to_rounding(p, expected)
    assert optimizer.report().to_dict() == pytest.approx(alone.report().to_dict(), rel=1e-9)
    assert route(model).numel == route(twin).numel
    assert audit(model, optimizer) == []
    return optimizer


def sharded(model, mesh, **options):
    for layer in (model[0], model[2], model):
        fully_shard(layer, mesh=mesh, **options)
    return model


@on_ranks(2, 3, 4)
def fsdp2():
    check_against_one_process(sharded(network(), mesh_of()), dist.get_rank(), dist.get_world_size())


@on_ranks(2)
def fsdp2_with_cpu_offload():
    model = sharded(network(), mesh_of(), offload_policy=CPUOffloadPolicy(pin_memory=False))
    check_against_one_process(model, dist.get_rank(), 2)


@on_ranks(4)
def hybrid_sharding():
    check_against_one_process(sharded(network(), mesh_of(2, 2)), dist.get_rank(), 4)


def tensor_parallel(mesh):
    return parallelize_module(network(), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


@on_ranks(2, 3)
def tensor_parallelism():
    check_against_one_process(tensor_parallel(mesh_of()), 0, 1)


@on_ranks(4)
def fsdp2_over_tensor_parallelism():
    grid = mesh_of(2, 2)
    model = sharded(tensor_parallel(grid["inner"]), grid["outer"])
    check_against_one_process(model, grid.get_local_rank("outer"), 2)


@on_ranks(2, 3, 4)
def ddp():
    model = DistributedDataParallel(network())
    optimizer = check_against_one_process(model, dist.get_rank(), dist.get_world_size())
    assert optimizer.process_group is model.process_group
    assert_same_on_all_ranks(model.parameters())


@on_ranks(2)
def ddp_does_not_share_when_told_so_or_when_ranks_have_parameters_of_their_own():
    model = DistributedDataParallel(network())
    optimizer = MuonAdamW.from_model(model, process_group=None)
    model(noise((2, 6), 0)).sum().backward()
    with counted_collectives() as counts:
        optimizer.step()
    assert not counts

    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(
        own := network(), ["2.weight"]
    )
    assert MuonAdamW.from_model(DistributedDataParallel(own)).process_group is None


@on_ranks(2)
def ddp_with_uneven_inputs_does_not_hang():
    model = DistributedDataParallel(network())
    optimizer = MuonAdamW.from_model(model)
    with model.join():
        train(model, optimizer, range(1 + dist.get_rank()))
    assert optimizer.report().groups[0].steps == 1 + dist.get_rank()
    assert_same_on_all_ranks(model.parameters())


@on_ranks(2)
def a_transformers_mixture_of_experts():
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 24, "moe_intermediate_size": 10, "vocab_size": 31, "head_dim": 8}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 3, "num_key_value_heads": 1}
    config = Qwen3MoeConfig(
        **sizes, **counts, num_experts=5, num_experts_per_tok=2, experts_implementation="eager"
    )
    twin = Qwen3MoeForCausalLM(config).double()
    model = copy.deepcopy(twin)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh_of())
    optimizer, alone = (MuonAdamW.from_model(m, per_head=True, **EXACT) for m in (model, twin))
    assert route(model)["model.layers.0.mlp.experts.gate_up_proj"].algorithm == "muon"
    for _ in range(2):
        tokens = torch.randint(31, (2, 9)).chunk(2)[dist.get_rank()]
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        # The model rounds to float32 inside, so its twin is given the very same gradients.
        for p, other in zip(model.parameters(), twin.parameters(), strict=True):
            other.grad = whole(p.grad)
        optimizer.step()
        alone.step()
    for p, expected in zip(model.parameters(), twin.parameters(), strict=True):
        assert_to_rounding(p, expected)
