"""Runs the scenarios of `ranks/` on real processes: one job for each world size."""

import functools
import traceback

import pytest
import torch.distributed as dist
from processes import run_on_ranks
from ranks import (  # noqa: F401
    auto,
    checkpoints,
    devices,
    faults,
    models,
    small_state,
    trainers,
    updates,
    whole_steps,
)
from ranks.common import SCENARIOS


def run_scenarios():
    """The traceback of each failure. They are printed too, because one can leave ranks waiting."""
    failures = {}
    for name, scenario in SCENARIOS[dist.get_world_size()].items():
        try:
            scenario()
        except (Exception, pytest.fail.Exception):
            failures[name] = f"on rank {dist.get_rank()}:\n{traceback.format_exc()}"
            print(name, failures[name], flush=True)
    return failures


@functools.cache
def outcome(world_size):
    try:
        return run_on_ranks(run_scenarios, world_size=world_size)
    except Exception as error:  # Kept, so that the job is not started again for each scenario.
        return [dict.fromkeys(SCENARIOS[world_size], f"the job failed: {error}")]


@pytest.mark.parametrize(
    ("world_size", "name"), [(size, name) for size in sorted(SCENARIOS) for name in SCENARIOS[size]]
)
def test_on_ranks(world_size, name):
    failures = [of_rank[name] for of_rank in outcome(world_size) if name in of_rank]
    assert not failures, failures[0]
