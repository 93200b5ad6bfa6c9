"""Sorts the parameters that have a gradient into buckets, each with the state that it needs."""

from collections.abc import Iterator, Mapping
from itertools import repeat
from operator import contains

import torch
from torch import Tensor

from .. import _core
from .._bucket import Bucket
from .._groups import Group, follow_cycled_momentum, move_scale_name, read_options, subgroups
from .._state import State, completed


def resolve(groups: list[Group], state: Mapping[Tensor, State]) -> Iterator[Bucket]:
    for index, group in enumerate(groups):
        options = read_options(index, group)
        move_scale_name(group)
        if "scheduled_momentum" in group and follow_cycled_momentum(group, options):
            options = read_options(index, group)
        for part in subgroups(index, group):
            part_options = options if part is group else read_options(index, part)
            for params, grads in _core.sort_active(members := part["params"]):
                states: list[State] = list(map(state.get, params, repeat({})))
                bucket = Bucket(index, group, part_options, members, params, params, grads, states)
                if params[0].is_cpu and isinstance(lr := group["lr"], Tensor) and not lr.is_cpu:
                    bucket.options = read_options(index, part | {"lr": lr.item()})
                bucket.entries = bucket.schema(0)
                _conform_states(bucket)
                yield bucket


def _conform_states(bucket: Bucket) -> None:
    """Adds the entries that the options need, and drops those of options that are off."""
    names, states = bucket.state_names, bucket.states
    has_no_others = sum(map(len, states)) == len(names) * len(states)
    if has_no_others and all(all(map(contains, states, repeat(name))) for name in names):
        return
    unused = set(_core.STATE_NAMES).difference(names)
    for at, state in enumerate(states):
        if not (all(name in state for name in names) and unused.isdisjoint(state)):
            kept = {name: value for name, value in state.items() if name not in unused}
            states[at] = completed(kept, bucket.params[at], bucket.options, bucket.schema(at))
            bucket.has_new_state = True


def as_real(bucket: Bucket) -> Bucket:
    """AdamW steps a complex number as two real ones, as in PyTorch."""

    def view(tensor: Tensor) -> Tensor:
        return torch.view_as_real(tensor) if tensor.is_complex() else tensor

    bucket.grads = [grad.resolve_conj() for grad in bucket.grads]
    return bucket.select(list(range(len(bucket.params))), view)
