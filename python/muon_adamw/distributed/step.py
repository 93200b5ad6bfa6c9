"""One step among several ranks: all check and plan, all agree, and only then does any write."""

from collections import defaultdict

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _core, _nonfinite
from .._groups import Group
from .._masters import Masters
from .._state import State
from .._step import Step, resting_movements
from .._tensors import FLOATS, NAMES
from .._work import Movement, Work, gather
from . import shards
from .agreement import Agreement
from .cluster import Cluster, has_dtensors
from .dtensors import local
from .exchange import Exchange
from .layouts import Layout, Peers
from .phases import Moved


class SharedStep:
    """Building one is collective. It raises on all ranks or on none, and changes nothing."""

    def __init__(
        self,
        cluster: Cluster,
        groups: list[Group],
        state: dict[Tensor, State],
        on_nonfinite: str,
        measure: bool,
    ) -> None:
        self._cluster, self._groups = cluster, groups
        agreement = Agreement(cluster, groups)
        with agreement.together():
            self.works = list(gather(groups, state))
            for work in self.works:
                shards.check_placements(work)
            agreement.describe(on_nonfinite)
        if misplaced := shards.find_misplaced(self.works):
            agreement.settle()
            shards.place_gradients(misplaced)
        with agreement.together():
            held = self._plan()
            peaks = _nonfinite.find_peaks(held, on_nonfinite)
        are_replicas = not has_dtensors(groups)
        checksum = sum(sum(values) for _, values in peaks) if are_replicas else 0.0
        culprits = _nonfinite.find_culprits(peaks)
        self.culprits, measure, is_idle = agreement.settle(
            culprits, measure, not self.works, checksum
        )
        self.measure = measure and not is_idle  # An idle rank would not join the sum.

    def _plan(self) -> list[Work]:
        """Sorts this rank's work into ordinary steps and exchanges, and returns all of it."""
        held: list[Work] = []
        alone: dict[Peers | None, list[Work]] = defaultdict(list)
        shared: dict[tuple[Peers, torch.dtype, object], list[tuple[Work, list[Layout]]]] = {}
        for work in self.works:
            for peers, shard, layouts in shards.localize(work, self._cluster):
                held.append(shard)
                if peers is None or work.options.algorithm != "muon":
                    alone[peers].append(shard)
                    continue
                update = FLOATS[_core.update_dtype(work.options, NAMES[shard.state_dtype])]
                kind = shard.state_dtype, shard.params[0].device
                shared.setdefault((peers, update, kind), []).append((shard, layouts))

        self._masters = Masters(shard for each in shared.values() for shard, _ in each)
        self._exchanges = [
            Exchange(self._cluster, peers, members, update)
            for (peers, update, _), members in shared.items()
        ]
        self._cluster.schedules = {each.key: each.schedule for each in self._exchanges}
        sizes: dict[torch.device, int] = defaultdict(int)
        for exchange in self._exchanges:
            alone[exchange.peers] += shards.local_works(exchange.local_tasks)
            sizes[exchange.device] = max(sizes[exchange.device], exchange.scratch.bytes)
        self._memory = {device: self._cluster.memory(n, device) for device, n in sizes.items()}
        self._steps = {peers: Step(works) for peers, works in alone.items()}
        return held

    def run(self, cpu: _core.Cpu, measure: bool) -> dict[int, list[Movement]]:
        """Takes the step. If `measure`, returns how each active group moved on all."""
        moved: dict[Peers | None, Moved] = defaultdict(list)
        self._masters.take_outside_writes()
        for peers, step in self._steps.items():
            for index, movements in step.run(cpu, measure).items():
                moved[peers] += [(index, movement) for movement in movements]
        for exchange in self._exchanges:
            moved[exchange.peers] += exchange.run(cpu, self._memory[exchange.device], measure)
        self._masters.round_into_parameters()
        for work in self.works:
            torch.autograd.graph.increment_version([*work.params, *map(local, work.params)])
        return self._sum_movements(moved) if measure else {}

    def _sum_movements(self, moved: dict[Peers | None, Moved]) -> dict[int, list[Movement]]:
        """Adds up the shards. Replicas have each measured everything."""
        everyone: dict[Peers | None, None] = {None: None}  # In the same order on all ranks.
        for index, group in enumerate(self._groups):
            for p in group["params"]:
                layout = self._cluster.layout(p)
                everyone[peers := layout.peers if layout else None] = None
                if p.grad is None:
                    moved[peers] += [(index, each) for each in resting_movements([local(p)])]
        total = torch.zeros(len(self._groups), 2, dtype=torch.float64, device="cpu")
        for peers in everyone:
            sums = torch.zeros_like(total)
            for index, movement in moved[peers]:
                sums[index] += sums.new_tensor([float(value) for value in movement])
            if peers is not None and not peers.are_replicas:
                sums = sums.to(peers.device(sums.device))
                dist.all_reduce(sums, group=peers.group)
            total += sums.cpu()
        return {work.index: [Movement(*total[work.index].tolist())] for work in self.works}
