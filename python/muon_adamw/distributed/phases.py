"""The three phases of a Muon step, one at a time, between parameters and message buffers."""

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby

import torch
from torch import Tensor

from .. import _core, backends
from .._work import Movement, Work
from ..backends import native, stacked
from .schedule import Piece

Moved = list[tuple[int, Movement]]
"""Movements, each with the index of its group."""


class Phases:
    """`members` gives each planned parameter's work, and its index there."""

    def __init__(self, members: list[tuple[Work, int]], device: torch.device) -> None:
        self._members = members
        self._buffers_on_host = device.type == "cpu"

    def accumulate(self, pieces: list[Piece], slots: list[Tensor] | None) -> None:
        """Updates the momenta, and writes their directions to the slots if there are any."""
        for work, is_native, members in self._kinds(pieces):
            alike = [pieces[at] for at in members]
            grads = [grad.resolve_neg() for grad in self._blocks(work.grads, alike)]
            momenta = self._blocks(work.state(_core.MOMENTUM), alike)
            directions = slots and [slots[at] for at in members]
            if is_native:
                native.accumulate(work.options, grads, momenta, directions)
                continue
            stack = stacked.accumulate(work.options, grads, momenta)
            if directions:
                torch._foreach_copy_(directions, stack.to(directions[0].device).unbind())

    def orthogonalize(
        self, cpu: _core.Cpu, tasks: list[_core.Task], directions: Tensor, updates: Tensor
    ) -> None:
        """The tasks lie end to end in both flat buffers."""
        start = 0
        for _, like in groupby(tasks, lambda t: (id(self._work(t)), t.shape, t.count)):
            alike = list(like)
            work, shape = self._work(alike[0]), (len(alike), *alike[0].shape)
            end = start + math.prod(shape)
            stack, results = directions[start:end].view(shape), updates[start:end].view(shape)
            start = end
            options = _core.task_options(work.options, alike[0].count)
            stored = [self.row_moment(t) for t in alike if options.normuon_beta2 is not None]
            moments = [moment.to(stack.device) for moment in stored] or None
            if backends.choose(options, stack) == "native":
                native.orthogonalize(cpu, options, [*stack], [*results], moments)
            else:
                compiled = options.ns_compile and stack.device.type in stacked.COMPILED_DEVICES
                results.copy_(stacked.orthogonalize(stack, options, moments, compiled))
            for moment, copy in zip(stored, moments or (), strict=True):
                moment.copy_(copy)

    def apply(self, pieces: list[Piece], slots: list[Tensor], measure: bool) -> Moved:
        """Decays the weights, and subtracts the updates in the slots."""
        moved: Moved = []
        for work, is_native, members in self._kinds(pieces):
            weights = self._blocks(work.weights, [pieces[at] for at in members])
            updates = [slots[at] for at in members]
            if is_native:
                movements = [native.apply(work.options, updates, weights, measure)]
            else:
                stack = torch.stack(updates).to(weights[0].device, work.state_dtype)
                movements = stacked.apply(work.options, work.lr, weights, stack, measure)
            moved += [(work.index, movement) for movement in movements]
        return moved

    def row_moment(self, task: _core.Task) -> Tensor:
        work, at = self._members[task.parameter]
        moment: Tensor = work.states[at][_core.ROW_MOMENT]
        return moment[task.rows]

    def _work(self, task: _core.Task) -> Work:
        return self._members[task.parameter][0]

    def _blocks(self, tensors: list[Tensor], pieces: list[Piece]) -> list[Tensor]:
        return [tensors[self._members[task.parameter][1]][block.local] for task, block in pieces]

    def _kinds(self, pieces: list[Piece]) -> Iterator[tuple[Work, bool, list[int]]]:
        """The indices of pieces of one work and shape, and whether native code can take them."""
        kinds: dict[object, list[int]] = defaultdict(list)
        for at, (task, block) in enumerate(pieces):
            kinds[id(self._work(task)), block.shape].append(at)
        for members in kinds.values():
            work = self._work(pieces[members[0]].task)
            is_native = backends.choose(work.options, work.params[0]) == "native"
            yield work, is_native and self._buffers_on_host, members
