"""Sends directions to their owners and updates back, one round behind the other."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import groupby

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _core, compat
from .._bucket import Bucket
from .._state import State
from .._tensors import NAMES
from ..backends import Backends
from ..backends.protocol import Backend, Operation
from ..backends.pytorch import SHAPING_OPTIONS
from .buffers import Buffers, Scratch, packed, within
from .context import DistributedContext
from .matrix_state import MatrixState, parts_of
from .schedule import Message, Piece, Round, Schedule
from .shardings import RankGroup


class Exchange:
    """The Muon buckets of one group of ranks. Its operations write; it changes nothing itself."""

    def __init__(
        self,
        context: DistributedContext,
        ranks: RankGroup,
        buckets: list[Bucket],
        update_dtype: torch.dtype,
    ) -> None:
        self._ranks, state = ranks, buckets[0].state_dtype
        self.device = ranks.device(buckets[0].device)
        self._members = [(bucket, at) for bucket in buckets for at in range(len(bucket.params))]
        shardings = [context.sharding(bucket.originals[at]) for bucket, at in self._members]
        kinds = [kind for kind, bucket in enumerate(buckets) for _ in bucket.params]
        options = [getattr(b.options, name) for b in buckets for name in SHAPING_OPTIONS]
        self.key = (state, repr(options), *kinds, *shardings)
        if (schedule := context.schedules.get(self.key)) is None:
            pairs = zip(self._members, shardings, strict=True)
            given = [(bucket.options, each.shards) for (bucket, _), each in pairs if each]
            schedule = Schedule(_core.Plan(given, NAMES[state]), ranks.rank, kinds)
        self.schedule = schedule
        self.scratch = Scratch(schedule, state, update_dtype, not ranks.are_replicas)
        self._requests: dict[object, dist.Work | None] = {}

    def local_buckets(self) -> Iterator[Bucket]:
        """The heads and experts that this rank holds whole, which it steps like any matrix."""
        pieces = [Piece(task, task.blocks[0]) for task in self.schedule.local]
        for members in self._alike(pieces, "count"):
            tasks = [pieces[at].task for at in members]
            blocks = self._blocks([pieces[at] for at in members])
            for state, task in zip(blocks.states, tasks, strict=True):
                bucket, at = self._members[task.parameter]
                parts = parts_of(bucket, task).items()
                state.update({name: bucket.states[at][name][part] for name, part in parts})
            yield replace(blocks, options=_core.task_options(blocks.options, tasks[0].count))

    def prepare(self, memory: Tensor, backends: Backends, measure: bool) -> list[Operation]:
        """While a rank computes one round, the next arrives and the one before leaves."""
        self._backends, self._measure = backends, measure
        self._matrix_state = MatrixState(self._members, self._ranks)
        rounds = [
            (each, *self.scratch.carve(memory, index))
            for index, each in enumerate(self.schedule.rounds)
        ]
        held = [piece for each in self.schedule.rounds for piece in each.kept]
        if not self._ranks.are_replicas:
            held += [piece for each in self.schedule.rounds for piece in each.sent.pieces]
        operations = self._matrix_state.measure_gradients(held)
        for turn in range(len(rounds) + 2):
            if turn < len(rounds):
                operations += self._send_directions(*rounds[turn][:2])
            if 0 <= turn - 1 < len(rounds):
                operations += self._orthogonalize(*rounds[turn - 1])
            if turn >= 2:
                each, _, updates = rounds[turn - 2]
                operations.append(self._wait(each.sent))
                operations += self._update(each.sent.pieces, packed(each.sent, updates.sent))
        return operations + self._matrix_state.share(self.schedule.local)

    def _send_directions(self, each: Round, directions: Buffers) -> Iterator[Operation]:
        if self._ranks.are_replicas:
            yield from self._momentum(each.sent.pieces, None)
        else:
            yield from self._momentum(each.sent.pieces, packed(each.sent, directions.sent))
            yield self._all_to_all(each.sent, directions.sent, each.received, directions.received)
        yield from self._momentum(each.kept, within(each, directions, each.kept))

    def _orthogonalize(
        self, each: Round, directions: Buffers, updates: Buffers
    ) -> Iterator[Operation]:
        pieces = each.received.pieces
        if not self._ranks.are_replicas:
            yield self._wait(each.received)
            yield _copy(
                within(each, directions, pieces), packed(each.received, directions.received)
            )
        start = 0
        for (bucket, shape, count), alike in groupby(each.owned, self._kind):
            states: list[State] = list(map(self._matrix_state.take, alike))
            place = slice(start, start := start + len(states) * math.prod(shape))
            stacks = [buffers.owned[place].view(-1, *shape) for buffers in (directions, updates)]
            options = _core.task_options(bucket.options, count)
            backend = self._backends.choose(options, stacks[0])
            yield backend.prepare_orthogonalize(options, stacks[0], stacks[1], states)
        yield _copy(packed(each.received, updates.received), within(each, updates, pieces))
        yield self._all_to_all(each.received, updates.received, each.sent, updates.sent)
        yield from self._update(each.kept, within(each, updates, each.kept))

    def _momentum(self, pieces: list[Piece], slots: list[Tensor] | None) -> Iterator[Operation]:
        for members in self._alike(pieces, "shape"):
            blocks = self._blocks([pieces[at] for at in members])
            directions = slots and [slots[at] for at in members]
            yield self._backend(blocks).prepare_momentum(blocks, directions)

    def _update(self, pieces: list[Piece], slots: list[Tensor]) -> Iterator[Operation]:
        for members in self._alike(pieces, "shape"):
            blocks = self._blocks([pieces[at] for at in members])
            updates = [slots[at] for at in members]
            yield self._backend(blocks).prepare_update(blocks, updates, self._measure)

    def _all_to_all(
        self, outgoing: Message, source: Tensor, incoming: Message, target: Tensor
    ) -> Operation:
        buffers = target[: sum(incoming.sizes)], source[: sum(outgoing.sizes)]
        requests, ranks = self._requests, self._ranks

        def run() -> None:
            sizes = incoming.sizes, outgoing.sizes
            requests[id(incoming)] = dist.all_to_all_single(*buffers, *sizes, ranks.group, True)

        return Operation(run)

    def _wait(self, incoming: Message) -> Operation:
        def run() -> None:
            if request := self._requests.pop(id(incoming)):
                request.wait()

        return Operation(run)

    def _backend(self, blocks: Bucket) -> Backend:
        """Under CPU offload the messages are on a device, which native code cannot reach."""
        backend = self._backends.choose(blocks.options, blocks.params[0])
        return backend if self.device.type == "cpu" else self._backends.torch

    def _kind(self, task: _core.Task) -> tuple[Bucket, tuple[int, ...], int]:
        return self._members[task.parameter][0], task.shape, task.count

    def _alike(self, pieces: list[Piece], by: str) -> Iterator[list[int]]:
        """The indices of pieces of one bucket, with one block shape or one count of matrices."""
        kinds: dict[object, list[int]] = defaultdict(list)
        for at, (task, block) in enumerate(pieces):
            bucket = self._members[task.parameter][0]
            kinds[bucket, block.shape if by == "shape" else task.count].append(at)
        return iter(kinds.values())

    def _blocks(self, pieces: list[Piece]) -> Bucket:
        """Blocks of one bucket. Master weights take the parameters' place."""
        bucket = self._members[pieces[0].task.parameter][0]
        places = [(self._members[task.parameter][1], block.local) for task, block in pieces]
        entries = [entry for entry in bucket.entries if entry.name != _core.MASTER]
        names = [entry.name for entry in entries if entry.sharding == "like_parameter"]
        return replace(
            bucket,
            entries=entries,
            originals=[bucket.originals[at] for at, _ in places],
            params=[bucket.weights[at][where] for at, where in places],
            grads=[bucket.grads[at][where] for at, where in places],
            states=[{n: bucket.states[at][n][where] for n in names} for at, where in places],
        )


def _copy(targets: list[Tensor], sources: list[Tensor]) -> Operation:
    return Operation(partial(compat.copy_all, targets, sources))
