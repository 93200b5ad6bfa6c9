"""The parts of the step pipeline that differ when several ranks take a step."""

from collections import defaultdict

import torch
import torch.distributed as dist

from .. import _core
from .._bucket import Bucket, UpdateNorms
from .._tensors import FLOATS, NAMES
from ..backends import Backends
from ..backends.protocol import Operation
from ..step.nonfinite import Scan
from ..step.ranks import Vote
from ..step.signals import DeferredSignals
from . import shards
from .agreement import Agreement
from .exchange import Exchange
from .shardings import RankGroup


class ManyRanks(Agreement):
    def localize(self, buckets: list[Bucket], signals: DeferredSignals) -> list[Bucket]:
        for bucket in buckets:
            shards.check_placements(bucket)
        self.describe_step()
        if misplaced := shards.find_misplaced(buckets):
            # Redistributing is collective, so all ranks must get this far, and have room for it.
            for bucket, at in misplaced:
                torch.empty(bucket.grads[at].shape, dtype=torch.float64, device=bucket.device)
            signals.defer()
            self.agree(Vote(False, False), Scan([]), signals)
            shards.place_gradients(misplaced)
        return [part for bucket in buckets for part in shards.localize(bucket, self._context)]

    def prepare(self, buckets: list[Bucket], backends: Backends, measure: bool) -> list[Operation]:
        alone: list[Bucket] = []
        shared: dict[tuple[RankGroup, torch.dtype, object], list[Bucket]] = defaultdict(list)
        for bucket in buckets:
            sharding = self._context.sharding(bucket.originals[0])
            if sharding is None or bucket.algorithm != "muon":
                alone.append(bucket)
            else:
                update = FLOATS[_core.update_dtype(bucket.options, NAMES[bucket.state_dtype])]
                shared[sharding.ranks, update, (bucket.state_dtype, bucket.device)].append(bucket)
        exchanges = [
            Exchange(self._context, ranks, members, update)
            for (ranks, update, _), members in shared.items()
        ]
        self._context.schedules = {each.key: each.schedule for each in exchanges}
        sizes: dict[torch.device, int] = defaultdict(int)
        for exchange in exchanges:
            alone += exchange.local_buckets()
            sizes[exchange.device] = max(sizes[exchange.device], exchange.scratch.bytes)
        memory = {device: self._context.memory(size, device) for device, size in sizes.items()}
        operations = super().prepare(alone, backends, measure)
        for exchange in exchanges:
            operations += exchange.prepare(memory[exchange.device], backends, measure)
        return operations

    def sum_norms(self, measured: list[UpdateNorms]) -> list[UpdateNorms]:
        """Adds up the shards. Replicas have each measured everything."""

        def sharing(parameter: torch.Tensor | None) -> RankGroup | None:
            sharding = None if parameter is None else self._context.sharding(parameter)
            return None if sharding is None or sharding.ranks.are_replicas else sharding.ranks

        members = (p for group in self._groups for p in group["params"])
        sides = [(index, name) for index in range(len(self._groups)) for name in ("muon", "adamw")]
        sums = {  # In the same order on all ranks.
            ranks: dict.fromkeys(sides, (0.0, 0.0))
            for ranks in dict.fromkeys(map(sharing, members))
        }
        for side, member, change, weight in measured:
            before = (totals := sums[sharing(member)])[side]
            totals[side] = before[0] + float(change), before[1] + float(weight)
        summed = []
        for ranks, totals in sums.items():
            rows = list(totals.values())
            if ranks is not None:
                device = ranks.device(torch.device("cpu"))
                table = torch.tensor(rows, dtype=torch.float64, device=device)
                dist.all_reduce(table, group=ranks.group)
                rows = table.tolist()
            summed += [UpdateNorms(side, None, *row) for side, row in zip(sides, rows, strict=True)]
        return summed
