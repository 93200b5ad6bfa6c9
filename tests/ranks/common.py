"""The registry of scenarios, and what they share."""

import functools
from collections import Counter, defaultdict
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils._python_dispatch import TorchDispatchMode

SCENARIOS = defaultdict(dict)
"""By world size and name."""

EXACT = {"lr": 0.02, "ns_dtype": torch.float64}


def on_ranks(*world_sizes):
    def register(scenario):
        for size in world_sizes:
            SCENARIOS[size][scenario.__name__] = scenario
        return scenario

    return register


@functools.cache
def mesh_of(*shape):
    names = ("outer", "inner")[-len(shape) :] if shape else None
    return init_device_mesh("cpu", shape or (dist.get_world_size(),), mesh_dim_names=names)


def noise(shape, seed, dtype=torch.float64):
    """The same on every rank."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def spread(tensor, mesh, placements):
    if mesh is None:
        return tensor.clone()
    return distribute_tensor(tensor.clone(), mesh, placements, src_data_rank=None)


def parameter(tensor, mesh=None, placements=None):
    return nn.Parameter(spread(tensor, mesh, placements))


def give_gradient(p, gradient):
    is_sharded = isinstance(p, DTensor)
    p.grad = spread(gradient, p.device_mesh, p.placements) if is_sharded else gradient.clone()


def give_noise(params, seed):
    for at, p in enumerate(params):
        give_gradient(p, noise(p.shape, 1000 * seed + at, p.dtype))


def whole(tensor):
    tensor = tensor.detach()
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor.clone()


def assert_to_rounding(found, expected):
    torch.testing.assert_close(whole(found), whole(expected), rtol=0, atol=1e-11)


def assert_same_on_all_ranks(tensors, group=None):
    mine = torch.cat([whole(tensor).flatten().double() for tensor in tensors])
    first = mine.clone()
    dist.broadcast(first, group=group, group_src=0)
    assert torch.equal(mine, first)


@contextmanager
def counted_collectives():
    """Counts every collective that reaches PyTorch's dispatcher, by name."""
    counts = Counter()

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if DTensor in types:
                return NotImplemented  # Lets it turn into operations on shards first.
            if "c10d" in func.namespace and not func.__name__.startswith(("wait", "_wrap")):
                counts[func.__name__.split(".")[0].strip("_")] += 1
            return func(*args, **(kwargs or {}))

    with Counting():
        yield counts
