"""One step on both sides: everything that can be refused, and then everything that writes."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from . import _adamw, _core, backends
from ._masters import Masters
from ._tensors import squared_norm, widened
from ._work import Movement, Work, check_tensors
from .backends import native, stacked


class Step:
    """Building one checks and plans the work, and changes nothing."""

    def __init__(self, works: list[Work]) -> None:
        self.works = works
        self._native: list[tuple[Work, _core.Jobs]] = []
        self._stacked: list[tuple[Work, list[stacked.Batch]]] = []
        self._adamw: list[Work] = []
        for work in works:
            is_muon = work.options.algorithm == "muon"
            is_native = is_muon and _backend(work) == "native"
            if not is_native or work.has_masters:
                check_tensors(work)
            if is_native:
                self._native.append((work, native.prepare(work)))
            elif is_muon:
                self._stacked.append((work, stacked.prepare(work)))
            else:
                self._adamw.append(work)
        self._masters = Masters(works)

    def run(self, cpu: _core.Cpu, measure: bool) -> dict[int, list[Movement]]:
        """Takes the step. If `measure`, returns how each active group moved, by its index."""
        self._masters.take_outside_writes()
        movements: dict[int, list[Movement]] = defaultdict(list)
        for work, moved in self._update(cpu, measure):
            movements[work.index] += moved
        self._masters.round_into_parameters()
        for work in self.works:  # Neither native code nor the fused kernel tells autograd.
            torch.autograd.graph.increment_version(work.params)
        if not measure:
            return {}
        for index, group in {work.index: work.group for work in self.works}.items():
            movements[index] += resting_movements(p for p in group["params"] if p.grad is None)
        return dict(movements)

    def _update(self, cpu: _core.Cpu, measure: bool) -> Iterator[tuple[Work, list[Movement]]]:
        # Native work goes first, because the core makes its last checks before it writes.
        moved = cpu.run([jobs for _, jobs in self._native], measure, torch.get_num_threads())
        for (work, _), movement in zip(self._native, moved, strict=True):
            yield work, [Movement(*movement)]
        for work, batches in self._stacked:
            yield work, stacked.step(work, batches, measure)
        for work in self._adamw:
            yield work, _adamw.step(work, measure)


def resting_movements(params: Iterable[Tensor]) -> list[Movement]:
    """Inactive parameters count towards the norm of their group."""
    return [Movement(0.0, squared_norm([p.to(widened(p.dtype))])) for p in params if p.numel()]


def _backend(work: Work) -> str:
    try:
        backends.check_available(work.options, work.params[0])
    except ValueError as error:
        raise ValueError(f"{work.label(0)}: {error} for ns_backend") from None
    return backends.choose(work.options, work.params[0])
