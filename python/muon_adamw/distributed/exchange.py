"""Sends directions to their owners and updates back, one bucket behind the other."""

from collections import deque
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _core, backends
from .._tensors import NAMES
from .._work import Work
from .buffers import Buffers, Scratch, packed, within
from .cluster import Cluster
from .layouts import Layout, Peers
from .phases import Moved, Phases
from .schedule import Bucket, Message, Schedule

_PLANNED_OPTIONS = [
    name for name, _ in _core.Options.defaults() if name.startswith(("ns_", "muon_"))
]


class Flight(NamedTuple):
    """A bucket whose directions or updates are on their way."""

    bucket: Bucket
    directions: Buffers
    updates: Buffers
    request: "dist.Work | None"

    def landed(self) -> "Flight":
        if self.request is not None:
            self.request.wait()
        return self


class Exchange:
    """The Muon work of one set of peers. Building one plans it, and changes nothing."""

    def __init__(
        self,
        cluster: Cluster,
        peers: Peers,
        shards: list[tuple[Work, list[Layout]]],
        update_dtype: torch.dtype,
    ) -> None:
        first = shards[0][0]
        self.peers, state = peers, first.state_dtype
        self.device = peers.device(first.params[0].device)
        self._members = [(work, at) for work, _ in shards for at in range(len(work.params))]
        self._phases = Phases(self._members, self.device)
        for work, _ in shards:
            backends.check_available(work.options, torch.empty(0, device=self.device))
        self.key = (
            state,
            *(
                (repr([getattr(work.options, name) for name in _PLANNED_OPTIONS]), *layouts)
                for work, layouts in shards
            ),
        )
        self.schedule = cluster.schedules.get(self.key) or self._plan(shards)
        self.scratch = Scratch(self.schedule, state, update_dtype, not peers.are_replicas)

    def _plan(self, shards: list[tuple[Work, list[Layout]]]) -> Schedule:
        given = [(work.options, layout.sharding) for work, layouts in shards for layout in layouts]
        state = NAMES[shards[0][0].state_dtype]
        kinds = [kind for kind, (_, layouts) in enumerate(shards) for _ in layouts]
        return Schedule(_core.Plan(given, state), self.peers.rank, kinds)

    @property
    def local_tasks(self) -> list[tuple[Work, int, _core.Task]]:
        return [(*self._members[task.parameter], task) for task in self.schedule.local]

    def run(self, cpu: _core.Cpu, memory: Tensor, measure: bool) -> Moved:
        """While a rank computes one bucket, the next arrives and the one before leaves."""
        buckets, moved = self.schedule.buckets, Moved()
        arriving: deque[Flight] = deque()
        returning: deque[Flight] = deque()
        for turn in range(len(buckets) + 2):
            if turn < len(buckets):
                directions, updates = self.scratch.carve(memory, turn)
                request = self._send_directions(buckets[turn], directions)
                arriving.append(Flight(buckets[turn], directions, updates, request))
            if turn >= 1 and arriving:
                bucket, directions, updates, _ = arriving.popleft().landed()
                self._orthogonalize(cpu, bucket, directions, updates)
                request = self._send_updates(bucket, updates)
                returning.append(Flight(bucket, directions, updates, request))
                slots = within(bucket, updates, bucket.kept)
                moved += self._phases.apply(bucket.kept, slots, measure)
            if turn >= 2:
                bucket, _, updates, _ = returning.popleft().landed()
                slots = packed(bucket.lent, updates.lent)
                moved += self._phases.apply(bucket.lent.pieces, slots, measure)
        self._share_row_moments()
        return moved

    def _send_directions(self, bucket: Bucket, directions: Buffers) -> "dist.Work | None":
        lent, request = bucket.lent, None
        if self.peers.are_replicas:
            self._phases.accumulate(lent.pieces, None)
        else:
            self._phases.accumulate(lent.pieces, packed(lent, directions.lent))
            request = self._swap(lent, directions.lent, bucket.borrowed, directions.borrowed)
        self._phases.accumulate(bucket.kept, within(bucket, directions, bucket.kept))
        return request

    def _orthogonalize(
        self, cpu: _core.Cpu, bucket: Bucket, directions: Buffers, updates: Buffers
    ) -> None:
        if bucket.borrowed.pieces and not self.peers.are_replicas:
            arrived = packed(bucket.borrowed, directions.borrowed)
            torch._foreach_copy_(within(bucket, directions, bucket.borrowed.pieces), arrived)
        self._phases.orthogonalize(cpu, bucket.owned, directions.owned, updates.owned)

    def _send_updates(self, bucket: Bucket, updates: Buffers) -> "dist.Work | None":
        if pieces := bucket.borrowed.pieces:
            leaving = packed(bucket.borrowed, updates.borrowed)
            torch._foreach_copy_(leaving, within(bucket, updates, pieces))
        return self._swap(bucket.borrowed, updates.borrowed, bucket.lent, updates.lent)

    def _swap(
        self, sent: Message, source: Tensor, received: Message, target: Tensor
    ) -> "dist.Work | None":
        source, target = source[: sum(sent.sizes)], target[: sum(received.sizes)]
        request: dist.Work | None = dist.all_to_all_single(
            target, source, received.sizes, sent.sizes, self.peers.group, async_op=True
        )
        return request

    def _share_row_moments(self) -> None:
        """Every rank keeps all of NorMuon's rows, so that checkpoints and owners can change."""
        starts: dict[int, int] = {}
        moments: list[Tensor] = []
        total = 0
        for index, (work, at) in enumerate(self._members):
            if work.options.normuon_beta2 is not None:
                starts[index] = total
                moments.append(work.states[at][_core.ROW_MOMENT])
                total += len(moments[-1])
        if not moments:
            return
        flat = moments[0].new_zeros(total)
        owned = [task for bucket in self.schedule.buckets for task in bucket.owned]
        for task in self.schedule.local + owned:
            if task.parameter in starts:
                flat[starts[task.parameter] :][task.rows] = self._phases.row_moment(task)
        flat = flat.to(self.device)
        dist.all_reduce(flat, group=self.peers.group)
        torch._foreach_copy_(moments, flat.to(moments[0].device).split([len(m) for m in moments]))
