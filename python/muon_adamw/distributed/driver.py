"""Decides with which ranks a step is taken, and takes it alone where sharing is not safe."""

import logging
from collections.abc import Callable
from contextlib import suppress

import torch.distributed as dist

from .. import compat
from .._groups import Group
from ..step.ranks import Ranks
from .agreement import RankMismatchError
from .context import DistributedContext, is_running
from .ranks import ManyRanks
from .rendezvous import ALL_CAME, PATIENCE, SOME_DID_NOT, rendezvous
from .replicas import NotReplicasError

logger = logging.getLogger("muon_adamw")

# One server answers every rank's rendezvous, which is too dear a guard for a larger group.
_MOST_RANKS_TO_GUARD_CLOSURES = 256
_LONGEST_ERROR = 1000


def run_step(
    context: DistributedContext,
    groups: list[Group],
    on_nonfinite: str,
    had_closure: bool,
    step: Callable[[Ranks], bool],
) -> bool:
    """Calls `step` with the ranks that take part, and returns what it does."""
    if not is_running():
        return step(Ranks())
    try:
        if context.replicas is not None and dist.get_world_size() > 1:
            context.share_with(context.replicas.find(groups, on_nonfinite))
        if not context.takes_part(groups):
            return step(Ranks())
        if context.is_assumed or had_closure:
            _meet(context, groups)
        return step(ManyRanks(context, groups, on_nonfinite))
    except NotReplicasError as reason:
        # For good, because the ranks' momenta may differ from here on.
        logger.info("MuonAdamW does not share Muon's work among DDP replicas: %s", reason)
        context.replicas = None
        context.share_with(None)
    return run_step(context, groups, on_nonfinite, had_closure, step)


@compat.never_compiled
def report_failed_closure(
    context: DistributedContext, groups: list[Group], error: Exception
) -> None:
    """Leaves word for the ranks that finish their closures. It waits for none of them."""
    if context.takes_part(groups):
        with suppress(Exception):  # If the job is lost, the closure's error says more.
            text = f"{type(error).__name__}: {error}"[:_LONGEST_ERROR]
            _meet(context, groups, f"rank {dist.get_rank()} failed: {text}")


def _meet(context: DistributedContext, groups: list[Group], failure: str | None = None) -> None:
    channels = context.channels(groups)
    if not context.is_assumed:
        largest = max((group.size() for group, _ in channels), default=0)
        if not context.guards_closures or largest > _MOST_RANKS_TO_GUARD_CLOSURES:
            return
    elif any(compat.count_collectives(*channel) is None for channel in channels):
        raise NotReplicasError("the back end of DDP's process group does not count collectives")
    news, all_came = failure, True
    for group, device in channels:
        outcome = rendezvous(group, device, news)
        all_came &= outcome != SOME_DID_NOT
        if outcome not in (ALL_CAME, SOME_DID_NOT):
            news = outcome
    if failure:
        return
    if news:
        raise RankMismatchError(f"no rank took the step, because the closure of {news}")
    if not all_came:
        context.guards_closures = False
        if context.is_assumed:
            reason = f"not every rank came to this step within {PATIENCE.total_seconds():g} s"
            logger.warning("MuonAdamW: %s, so each now does all of Muon's work", reason)
            raise NotReplicasError(reason)
