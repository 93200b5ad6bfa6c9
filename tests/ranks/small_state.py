"""State of 8 and 16 bits on replicas and on shards."""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from stored import MOMENTS, distance, moment, weight
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.tensor import Shard

from muon_adamw import MuonAdamW

from .checkpoints import reloaded, shared_folder
from .common import assert_same_on_all_ranks, give_noise, mesh_of, noise, on_ranks, parameter, whole

SMALL = {"state_dtype": torch.int8, "master_weights": "remainder"}
# Each with its sharded axis. On three ranks, shards are uneven or empty, and some cut a block.
WEIGHTS = [
    ({"algorithm": "muon"}, (50, 100), 0),
    ({"algorithm": "muon"}, (24, 192), 1),
    ({"algorithm": "muon"}, (50, 100), 1),
    ({"algorithm": "muon", "muon_shape": (3, 32, 48), "muon_transposed": True}, (48, 96), 0),
    ({"algorithm": "muon", "muon_shape": (3, 40, 48), "muon_transposed": True}, (48, 120), 0),
    ({"algorithm": "muon", "muon_shape": (2, 36, 64)}, (2, 36, 64), 1),
    ({"algorithm": "adamw"}, (2, 2050), 0),
    ({"algorithm": "adamw"}, (24, 192), 1),
    ({"algorithm": "adamw"}, (4100,), 0),
]


def build(mesh=None, axis=None, **options):
    model = nn.ParameterList(
        parameter(noise(shape, at, torch.bfloat16), mesh, [Shard(own if axis is None else axis)])
        for at, (_, shape, own) in enumerate(WEIGHTS)
    )
    groups = [{"params": [p], **group} for p, (group, *_) in zip(model, WEIGHTS, strict=True)]
    return model, MuonAdamW(groups, lr=1e-3, **SMALL | options)


def train(model, optimizer, steps):
    for step in steps:
        give_noise(model, step + 1)
        optimizer.step()
    return model, optimizer


def gathered(model, optimizer):
    def of(tensor):
        return whole(tensor.int() if tensor.dtype == torch.int16 else tensor)  # Gloo has no int16.

    return [{"weight": of(p)} | {n: of(t) for n, t in optimizer.state[p].items()} for p in model]


def assert_close(found, expected, tolerance):
    for at, pair in enumerate(zip(found, expected, strict=True)):
        for name in (n for n in MOMENTS if n in pair[1] or f"{n}_codes" in pair[1]):
            assert distance(*(moment(state, name) for state in pair)) <= tolerance, (at, name)
        start = noise(WEIGHTS[at][1], at, torch.bfloat16).double()
        moves = (weight(state["weight"], state) - start for state in pair)
        assert distance(*moves) <= 5 * tolerance, at


@on_ranks(3)
def small_state_trains_on_shards_as_alone():
    expected = gathered(*train(*build(state_dtype=None), range(2)))
    for backend in ("native", "torch"):
        found = gathered(*train(*build(mesh_of(), ns_backend=backend), range(2)))
        assert_close(found, expected, 0.015)
        has_codes = [any(name.endswith("_codes") for name in state) for state in found]
        assert has_codes == [True, True, False, True, False, True, True, True, False]


@on_ranks(3)
def rounding_keeps_replicas_equal():
    for backend in ("native", "torch"):
        options = {"master_weights": "stochastic", "process_group": dist.group.WORLD}
        states = gathered(*train(*build(ns_backend=backend, **options), range(2)))
        assert_same_on_all_ranks([tensor for state in states for tensor in state.values()])


@on_ranks(3)
def small_state_resumes_and_reshards():
    model, optimizer = train(*build(mesh_of()), range(2))
    saved = gathered(model, optimizer)

    def with_weights(other_model, other):
        with torch.no_grad():
            for p, state in zip(other_model, saved, strict=True):
                p.copy_(parameter(state["weight"], *placement_of(p)))
        return other_model, other

    with shared_folder() as folder:
        dcp.save({"optimizer": get_optimizer_state_dict(model, optimizer)}, checkpoint_id=folder)
        resumed = with_weights(*build(mesh_of()))
        dcp.load(loaded := {"optimizer": get_optimizer_state_dict(*resumed)}, checkpoint_id=folder)
        set_optimizer_state_dict(*resumed, loaded["optimizer"])
        # Other shards, which put some parameters into another storage.
        for other_model, other in (with_weights(*build()), with_weights(*build(mesh_of(), -1))):
            other.load_distributed_checkpoint(other_model, folder)
            assert_close(gathered(other_model, other), saved, 0.007)
    full = get_optimizer_state_dict(
        model, optimizer, options=StateDictOptions(full_state_dict=True)
    )
    if torch.__version__ < "2.16":  # It gathers uneven columns with gaps, and broadcasts the gaps.
        for state in full["state"].values():
            state.update({name: tensor.contiguous() for name, tensor in state.items()})
    wide = with_weights(*build(mesh_of(), state_dtype=None))
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_optimizer_state_dict(*wide, reloaded(full), options=options)
    assert_close(gathered(*wide), saved, 1e-6)
    found, expected = (gathered(*train(*each, [2])) for each in (resumed, (model, optimizer)))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def placement_of(p):
    return getattr(p, "device_mesh", None), getattr(p, "placements", None)
