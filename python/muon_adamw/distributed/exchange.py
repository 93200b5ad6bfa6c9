"""Sends directions to their owners and updates back, as the schedule says."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _core, compat
from .._bucket import Bucket
from .._tensors import NAMES
from ..backends import Backends
from ..backends.protocol import Backend, Operation
from .blocks import blocks_of, parts_of
from .buffers import Buffer, Slot, views
from .context import DistributedContext
from .instructions import (
    Accumulate,
    AllToAll,
    Apply,
    Broadcast,
    Copy,
    Instruction,
    Orthogonalize,
    Piece,
    Wait,
)
from .matrix_state import MatrixState
from .mean_squares import MeanSquares
from .schedule import Schedule
from .shardings import RankGroup

_PLANNED_OPTIONS = [
    n for n, _ in _core.Options.defaults() if n.startswith(("ns_", "muon_", "lr_scale"))
]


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
        self._is_offloaded = self.device != buckets[0].device
        self._members = [(bucket, at) for bucket in buckets for at in range(len(bucket.params))]
        shardings = [each for b in buckets for each in context.sharding.of_bucket(b.originals)]
        kinds = [kind for kind, bucket in enumerate(buckets) for _ in bucket.params]
        options = [getattr(b.options, name) for b in buckets for name in _PLANNED_OPTIONS]
        self.key = (state, buckets[0].device, self.device, repr(options), *kinds, *shardings)
        if (planned := context.planned.get(self.key)) is None:
            pairs = zip(self._members, shardings, strict=True)
            given = [(bucket.options, each.shards) for (bucket, _), each in pairs if each]
            stays = any(bucket.options.ns_backend == "native" for bucket in buckets)
            plan = _core.Plan(given, NAMES[state], self._is_offloaded and not stays)
            schedule = Schedule(plan, ranks, kinds, state, update_dtype)
            planned = schedule, MeanSquares(self._members, schedule.instructions)
        self.schedule, self._mean_squares = self.planned = planned
        self.bytes = {self.device: self.schedule.bytes}
        """The scratch memory that it needs."""
        if self._is_offloaded:
            self.bytes[buckets[0].device] = self.schedule.largest_batch_bytes
        self._requests: dict[int, dist.Work | None] = {}

    def local_buckets(self) -> Iterator[Bucket]:
        kinds: dict[object, list[_core.Task]] = defaultdict(list)
        for task in self.schedule.local:
            kinds[self._members[task.parameter][0], task.count].append(task)
        for tasks in kinds.values():
            blocks = blocks_of(self._members, [Piece(task, task.blocks[0]) for task in tasks])
            for state, task in zip(blocks.states, tasks, strict=True):
                bucket, at = self._members[task.parameter]
                parts = parts_of(bucket, task).items()
                state.update({name: bucket.states[at][name][part] for name, part in parts})
            options = _core.task_options(bucket.options, tasks[0].count)
            yield replace(blocks, options=options, entries=bucket.entries)

    def prepare(
        self, memory: dict[torch.device, Tensor], backends: Backends, measure: bool
    ) -> list[Operation]:
        self._memory, self._backends, self._measure = memory, backends, measure
        self._matrix_state = MatrixState(self._members, self._ranks, self._mean_squares)
        operations = self._matrix_state.sum_mean_squares()
        for instruction in self.schedule.instructions:
            operations += self._prepare(instruction)
        return operations + self._matrix_state.share(self.schedule.local)

    def _prepare(self, instruction: Instruction) -> list[Operation]:
        match instruction:
            case Accumulate(pieces, slots):
                return self._accumulate(blocks_of(self._members, pieces), slots)
            case Orthogonalize(tasks, directions, updates):
                return [self._orthogonalize(tasks, self._view(directions), self._view(updates))]
            case Apply(pieces, slots):
                return self._apply(blocks_of(self._members, pieces), slots)
            case Copy(pairs):
                return [_copy(*(self._views([pair[at] for pair in pairs]) for at in range(2)))]
            case AllToAll(axis, target, source, target_sizes, source_sizes):
                given = self._view(target), self._view(source), target_sizes, source_sizes
                return [self._start(instruction, axis, partial(dist.all_to_all_single, *given))]
            case Broadcast(owner, updates):
                send = partial(dist.broadcast, self._view(updates), self._ranks.ranks[owner])
                return [self._start(instruction, 0, send)]
            case Wait():
                return [Operation(partial(_wait, self._requests, instruction))]

    def _accumulate(self, blocks: Bucket, slots: list[Slot] | None) -> list[Operation]:
        backend = self._backend(blocks)
        if slots is None or not self._is_offloaded:
            return [backend.prepare_momentum(blocks, self._views(slots) if slots else None)]
        staged = self._staged(blocks, slots)
        return [backend.prepare_momentum(blocks, staged), _copy(self._views(slots), staged)]

    def _orthogonalize(
        self, tasks: list[_core.Task], directions: Tensor, updates: Tensor
    ) -> Operation:
        options = _core.task_options(self._members[tasks[0].parameter][0].options, tasks[0].count)
        backend, states = self._backends.choose(options, directions), self._matrix_state.take(tasks)
        return backend.prepare_orthogonalize(options, directions, updates, states)

    def _apply(self, blocks: Bucket, slots: list[Slot]) -> list[Operation]:
        backend, updates = self._backend(blocks), self._views(slots)
        if not self._is_offloaded:
            return [backend.prepare_update(blocks, updates, self._measure)]
        staged = self._staged(blocks, slots)
        return [_copy(staged, updates), backend.prepare_update(blocks, staged, self._measure)]

    def _start(
        self, instruction: Instruction, axis: int, collective: Callable[..., dist.Work | None]
    ) -> Operation:
        requests, group = self._requests, self._ranks.axes[axis].group

        def run() -> None:
            requests[id(instruction)] = collective(group=group, async_op=True)

        return Operation(run)

    def _backend(self, blocks: Bucket) -> Backend:
        return self._backends.choose(blocks.options, blocks.params[0])

    def _views(self, slots: list[Slot]) -> list[Tensor]:
        return views(self._memory[self.device], slots)

    def _view(self, slot: Slot) -> Tensor:
        return self._views([slot])[0]

    def _staged(self, blocks: Bucket, slots: list[Slot]) -> list[Tensor]:
        """Places beside offloaded blocks. Each batch uses the same, because its copies block."""
        staging = Buffer(slots[0].buffer.dtype)
        return views(self._memory[blocks.device], staging.end_to_end(slot.shape for slot in slots))


def _copy(targets: list[Tensor], sources: list[Tensor]) -> Operation:
    return Operation(partial(compat.copy_all, targets, sources))


def _wait(requests: dict[int, dist.Work | None], wait: Wait) -> None:
    """On a GPU it is the stream that waits, and not the host."""
    for collective in wait.collectives:
        if request := requests.pop(id(collective)):
            request.wait()
