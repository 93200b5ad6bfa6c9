"""Sorts the parameters that have a gradient into buckets, each with the state that it needs."""

from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from itertools import repeat
from operator import contains

import torch
from torch import Tensor

from .. import _core
from .._bucket import Bucket
from .._conversion import conformed
from .._groups import (
    Group,
    follow_cycled_momentum,
    move_scale_name,
    positions_in,
    read_options,
    subgroups,
)
from .._state import State, dtype_of, split_by_storage
from .._storage import MOMENTS


def resolve(groups: list[Group], state: Mapping[Tensor, State]) -> Iterator[Bucket]:
    positions = cache(partial(positions_in, groups))
    for index, group in enumerate(groups):
        options = read_options(index, group)
        move_scale_name(group)
        if "scheduled_momentum" in group and follow_cycled_momentum(group, options):
            options = read_options(index, group)
        for part in subgroups(index, group):
            part_options = options if part is group else read_options(index, part)
            for params, grads in _sort_active(members := part["params"], part_options):
                states: list[State] = list(map(state.get, params, repeat({})))
                bucket = Bucket(index, group, part_options, members, params, params, grads, states)
                if params[0].is_cpu and isinstance(lr := group["lr"], Tensor) and not lr.is_cpu:
                    bucket.options = read_options(index, part | {"lr": lr.item()})
                bucket.entries = bucket.schema(0)
                _conform_states(bucket, positions)
                yield bucket


def _sort_active(
    members: list[Tensor], options: _core.Options
) -> Iterator[tuple[list[Tensor], list[Tensor]]]:
    for params, grads in _core.sort_active(members):
        for chosen in (parts := split_by_storage(params, options)):
            yield [params[at] for at in chosen], [grads[at] for at in chosen]
        if not parts:
            yield params, grads


def _conform_states(bucket: Bucket, positions: Callable[[], dict[int, int]]) -> None:
    """Gives each state the entries that the options need, in their storage, and no others."""
    names, states = bucket.state_names, bucket.states
    # The names do not tell a bfloat16 moment from a float32 one.
    moment = next(entry for entry in bucket.entries if entry.name.startswith(MOMENTS))
    dtype = dtype_of(bucket.params[0], moment)

    def are_alike(states: list[State]) -> bool:
        has_all = all(all(map(contains, states, repeat(name))) for name in names)
        return has_all and {getattr(s[moment.name], "dtype", None) for s in states} == {dtype}

    if sum(map(len, states)) == len(names) * len(states) and are_alike(states):
        return
    unused = set(_core.STATE_NAMES).difference(names)
    for at, (p, state) in enumerate(zip(bucket.params, states, strict=True)):
        if not (are_alike([state]) and unused.isdisjoint(state)):
            states[at] = conformed(state, p, bucket.options, bucket.schema(at), positions()[id(p)])
            bucket.has_new_state = True


def as_real(bucket: Bucket) -> Bucket:
    """AdamW steps a complex number as two real ones, as in PyTorch."""

    def view(tensor: Tensor) -> Tensor:
        return torch.view_as_real(tensor) if tensor.is_complex() else tensor

    bucket.grads = [grad.resolve_conj() for grad in bucket.grads]
    return bucket.select(list(range(len(bucket.params))), view)
