"""Finds out whether all ranks have come to a step, without a collective.

A collective that one rank never joins hangs, or is paired with another of that rank's, such as a
gradient's all-reduce. A wait on the job's key-value store can time out and harms nothing.
"""

from __future__ import annotations

from datetime import timedelta
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from .. import compat

PATIENCE = timedelta(seconds=30)

ALL_CAME, SOME_DID_NOT = "all came", "some did not"


class _Last(NamedTuple):
    collectives: int = -1
    attempt: int = 0
    finished: str | None = None
    """The key of a rendezvous that all came to, and that is still in the store."""


_last: WeakKeyDictionary[dist.ProcessGroup, _Last] = WeakKeyDictionary()


def rendezvous(group: dist.ProcessGroup, device: torch.device, failure: str | None = None) -> str:
    """`ALL_CAME`, `SOME_DID_NOT`, or a rank's `failure`. It is the same for all who come.

    Ranks meet only if they have started equally many of the group's collectives on this device.
    One that brings a failure does not wait.
    """
    collectives = compat.count_collectives(group, device)
    if collectives is None:
        return SOME_DID_NOT
    last, store = _last.get(group, _Last()), group.get_group_store()
    attempt = last.attempt + 1 if collectives == last.collectives else 0
    _last[group] = _Last(collectives, attempt, last.finished)
    key = f"muon_adamw/{device.type}/{collectives}/{attempt}"

    proposal = failure or ALL_CAME
    if failure is None and store.add(f"{key}/arrivals", 1) == group.size():
        if last.finished:  # Every rank has read it by now.
            store.delete_key(last.finished)
            store.delete_key(f"{last.finished}/arrivals")
    elif failure is None:
        proposal = SOME_DID_NOT
        if not _wait_for_key(group, key) and _wait_if_busy(device):
            _wait_for_key(group, key)
    outcome: str = store.compare_set(key, "", proposal).decode()  # The first to write decides.
    if outcome == ALL_CAME:
        _last[group] = _Last(collectives, attempt, key)
    return outcome


def _wait_for_key(group: dist.ProcessGroup, key: str) -> bool:
    try:
        group.get_group_store().wait([key], PATIENCE)
    except RuntimeError:  # It timed out. A lost store fails at its next use too.
        return False
    return True


def _wait_if_busy(device: torch.device) -> bool:
    """Whether the device had work left.

    Under NCCL the host runs ahead, while the gradients' all-reduce still waits for a rank that is
    saving a checkpoint, say. That rank is not late for the step until the all-reduce is over.
    """
    if device.type == "cpu" or (stream := torch.accelerator.current_stream(device)).query():
        return False
    stream.synchronize()
    return True
