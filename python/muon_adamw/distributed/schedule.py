"""Turns the core's plan into one rank's instructions. That is done once, not at every step."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from itertools import cycle, groupby
from operator import attrgetter
from typing import NamedTuple, TypeVar

import torch

from .. import _core
from .buffers import Buffer, Slot, coalesce, lay_out
from .instructions import (
    Accumulate,
    Apply,
    Broadcast,
    Copy,
    Instruction,
    Orthogonalize,
    Piece,
    Wait,
)
from .routes import Pair, Route
from .shardings import RankGroup

Placed = list[tuple[Piece, Slot]]
Item = TypeVar("Item")

_OWNER = attrgetter("owner")


class _Phases(NamedTuple):
    """One round of sharded matrices."""

    send: list[Instruction]
    compute: list[Instruction]
    finish: list[Instruction]


class Schedule:
    def __init__(
        self,
        plan: _core.Plan,
        ranks: RankGroup,
        kinds: list[int],
        state: torch.dtype,
        update: torch.dtype,
    ) -> None:
        """`kinds` is equal for the parameters of one bucket."""
        self._rank, self._kinds, self._state, self._update = ranks.rank, kinds, state, update
        self._most_owned, self._most_held = plan.room
        self._buffers: list[Buffer] = []
        self.largest_batch_bytes = 0
        self.local = plan.local_tasks(ranks.rank)
        """The heads and experts that this rank holds whole, and steps like any matrix."""
        rounds = [sorted(tasks, key=self._kind) for tasks in plan.rounds(ranks.rank)]
        if ranks.are_replicas:
            self.instructions = list(self._among_replicas(rounds))
        else:
            self.instructions = list(self._among_shards(rounds, plan, Route(ranks)))
        self.bytes = lay_out(self._buffers)

    def _among_shards(
        self, rounds: list[list[_core.Task]], plan: _core.Plan, route: Route
    ) -> Iterator[Instruction]:
        """While a rank computes one round, the next arrives and the one before leaves."""
        # The planner counts on these eleven. Updates leave `computed` as soon as they are made.
        (computed,) = self._new_buffers(self._update)
        in_flight = [self._new_buffers(*[self._state] * 3, *[self._update] * 2) for _ in range(2)]
        pairs = route.pairs + [(receiver, sender) for sender, receiver in route.pairs]
        phases = []
        for at, tasks in enumerate(rounds):
            sizes = dict(zip(pairs, plan.message_sizes(at, pairs) or (), strict=False))
            phases.append(self._round(tasks, route, sizes, [computed, *in_flight[at % 2]]))
        for turn in range(len(phases) + 2):
            for phase, at in enumerate((turn, turn - 1, turn - 2)):
                if 0 <= at < len(phases):
                    yield from phases[at][phase]

    def _round(
        self, tasks: list[_core.Task], route: Route, sizes: dict[Pair, int], buffers: list[Buffer]
    ) -> _Phases:
        """`sizes` is by holder and owner, and empty if nothing travels between any ranks."""
        computed, assembled, directions_out, directions_in, updates_out, updates_in = buffers
        owned = [task for task in tasks if task.owner == self._rank]
        directions, updates = _assemble(owned, assembled), _assemble(owned, computed)
        send: list[Instruction] = [*self._accumulate(self._own(directions))]
        compute: list[Instruction] = [*self._orthogonalize(owned, assembled, computed)]
        apply_own = self._apply(self._own(updates))
        if not sizes:
            return _Phases(send, [*compute, *apply_own], [])

        held = [Piece(t, block) for t in tasks if t.owner != self._rank for block in t.blocks]
        missing = [piece for piece, _ in directions if piece.block.holder != self._rank]
        back = {(owner, holder): size for (holder, owner), size in sizes.items()}
        (to_owners, from_holders), (to_holders, from_owners) = map(route.offsets, (sizes, back))
        owner_of, holder_of = attrgetter("task.owner"), attrgetter("block.holder")

        start, wait = route.send(sizes, directions_out, directions_in)
        sent = _pack(held, owner_of, directions_out, to_owners)
        send = [*self._accumulate(sent), *start, *send]
        places, arrived = dict(directions), _pack(missing, holder_of, directions_in, from_holders)
        compute = [wait, Copy(coalesce((places[p], slot) for p, slot in arrived)), *compute]

        start, wait = route.send(back, updates_out, updates_in)
        places, leaving = dict(updates), _pack(missing, holder_of, updates_out, to_holders)
        compute += [Copy(coalesce((slot, places[p]) for p, slot in leaving)), *start, *apply_own]
        returned = _pack(held, owner_of, updates_in, from_owners)
        return _Phases(send, compute, [wait, *self._apply(returned)])

    def _among_replicas(self, rounds: list[list[_core.Task]]) -> Iterator[Instruction]:
        """Each round's updates are gathered while the next round is computed.

        The owners' shares differ in size, so this all-gather is a broadcast from each, as it is
        inside PyTorch's NCCL back end. It needs no padding, and no copy for each peer.
        """
        assembled, *others = self._new_buffers(self._state, *[self._update] * 4)
        inboxes = cycle(others[2:])
        in_flight: deque[tuple[int, list[Instruction]]] = deque()
        for at, tasks in enumerate(rounds):
            by_owner = {
                owner: list(each) for owner, each in groupby(sorted(tasks, key=_OWNER), _OWNER)
            }
            owned, computed = by_owner.get(self._rank, []), others[at % 2]
            yield from self._accumulate(_assemble(owned, assembled))
            while in_flight and in_flight[0][0] < at - 1:  # It may still be sending `computed`.
                yield from in_flight.popleft()[1]
            yield from self._orthogonalize(owned, assembled, computed)
            sizes = {owner: sum(map(_elements, each)) for owner, each in by_owner.items()}
            incoming = sizes | {self._rank: 0}
            for owners in _runs(list(sizes), incoming.__getitem__, self._most_held):
                if len(in_flight) == 2:
                    yield from in_flight.popleft()[1]
                inbox = next(inboxes)
                slots = inbox.end_to_end((incoming[owner],) for owner in owners)
                broadcasts = [
                    Broadcast(owner, slot if slot.elements else computed.slot(0, (sizes[owner],)))
                    for owner, slot in zip(owners, slots, strict=True)
                ]
                yield from broadcasts
                theirs = [task for o in owners if o != self._rank for task in by_owner[o]]
                placed = _assemble(theirs, inbox)
                yield from (Accumulate(each.pieces, None) for each in self._accumulate(placed))
                in_flight.append((at, [Wait(broadcasts), *self._apply(placed)]))
            yield from self._apply(_assemble(owned, computed))
        for _, instructions in in_flight:
            yield from instructions

    def _new_buffers(self, *dtypes: torch.dtype) -> list[Buffer]:
        self._buffers += (new := list(map(Buffer, dtypes)))
        return new

    def _kind(self, task: _core.Task) -> tuple[int, tuple[int, ...], int]:
        """Equal for tasks that can be stacked."""
        return self._kinds[task.parameter], task.shape, task.count

    def _own(self, placed: Placed) -> Placed:
        return [(piece, slot) for piece, slot in placed if piece.block.holder == self._rank]

    def _orthogonalize(
        self, owned: list[_core.Task], directions: Buffer, updates: Buffer
    ) -> Iterator[Orthogonalize]:
        start = 0
        for (_, shape, _), alike in groupby(owned, self._kind):
            stack = (len(tasks := list(alike)), *shape)
            yield Orthogonalize(tasks, directions.slot(start, stack), updates.slot(start, stack))
            start += math.prod(stack)

    def _accumulate(self, placed: Placed) -> list[Accumulate]:
        return [Accumulate(*batch) for batch in self._batches(placed)]

    def _apply(self, placed: Placed) -> list[Apply]:
        return [Apply(*batch) for batch in self._batches(placed)]

    def _batches(self, placed: Placed) -> Iterator[tuple[list[Piece], list[Slot]]]:
        """Blocks of one bucket, few enough for a back end's own scratch memory."""
        kinds: dict[object, Placed] = defaultdict(list)
        for piece, slot in placed:
            kinds[self._kinds[piece.task.parameter]].append((piece, slot))
        for alike in kinds.values():
            for batch in _runs(alike, lambda each: each[1].elements, self._most_owned):
                slots = [slot for _, slot in batch]
                size = lay_out([Buffer(self._state, sum(slot.elements for slot in slots))])
                self.largest_batch_bytes = max(self.largest_batch_bytes, size)
                yield [piece for piece, _ in batch], slots


def _elements(task: _core.Task) -> int:
    return math.prod(task.shape)


def _assemble(tasks: list[_core.Task], buffer: Buffer) -> Placed:
    """Where their blocks are when the tasks lie end to end."""
    wholes = zip(tasks, buffer.end_to_end(task.shape for task in tasks), strict=True)
    return [(Piece(t, block), whole.cut(block.within)) for t, whole in wholes for block in t.blocks]


def _pack(
    pieces: list[Piece], peer_of: Callable[[Piece], int], buffer: Buffer, offsets: dict[int, int]
) -> Placed:
    """Where blocks are in the messages between this rank and its peers."""
    placed: Placed = []
    for peer, group in groupby(sorted(pieces, key=peer_of), peer_of):
        message = list(group)
        slots = buffer.end_to_end((piece.block.shape for piece in message), offsets[peer])
        placed += zip(message, slots, strict=True)
    return placed


def _runs(items: list[Item], size_of: Callable[[Item], int], most: int) -> list[list[Item]]:
    """Consecutive items that fit within `most`, or one that does not."""
    runs: list[list[Item]] = []
    total = 0
    for item in items:
        total += size_of(item)
        if not runs or total > most:
            runs.append([])
            total = size_of(item)
        runs[-1].append(item)
    return runs
