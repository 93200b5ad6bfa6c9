"""The parts of the step pipeline that differ when several ranks take a step."""

from collections import defaultdict
from itertools import zip_longest

import torch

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
        layouts = list(map(shards.layout_of, buckets))
        pairs = zip_longest(buckets, layouts, self._context.checked[: len(buckets)])
        changed = [bucket for bucket, now, before in pairs if now is None or now != before]
        for bucket in changed:
            shards.check(bucket, self._context.sharding)
        self.describe_step()
        if misplaced := shards.find_misplaced(changed):
            # Redistributing is collective, so all ranks must get this far, and have room for it.
            for bucket, at in misplaced:
                torch.empty(bucket.grads[at].shape, dtype=torch.float64, device=bucket.device)
            signals.defer()
            self.agree(Vote(False, False), Scan([]), signals)
            shards.place_gradients(misplaced)
        self._context.checked = [] if misplaced else layouts
        return [p for bucket in buckets for p in shards.localize(bucket, self._context.sharding)]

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
        self._context.planned = {each.key: each.planned for each in exchanges}
        sizes: dict[torch.device, int] = defaultdict(int)
        for exchange in exchanges:
            alone += exchange.local_buckets()
            for device, size in exchange.bytes.items():
                sizes[device] = max(sizes[device], size)
        memory = {device: self._context.memory(size, device) for device, size in sizes.items()}
        operations = super().prepare(alone, backends, measure)
        for exchange in exchanges:
            operations += exchange.prepare(memory, backends, measure)
        return operations

    def sum_norms(self, measured: list[UpdateNorms]) -> list[UpdateNorms]:
        """Adds up the shards. Replicas have each measured everything."""

        def sharing(parameter: torch.Tensor | None) -> RankGroup | None:
            sharding = None if parameter is None else self._context.sharding(parameter)
            return None if sharding is None or sharding.ranks.are_replicas else sharding.ranks

        members = [p for group in self._groups for p in group["params"]]
        sides = [(index, name) for index in range(len(self._groups)) for name in ("muon", "adamw")]
        summed = [each for each in measured if sharing(each.member) is None]
        # In the same order on all ranks.
        for ranks, member in {sharing(p): p for p in members}.items():
            if ranks is not None:
                device = ranks.device(member.device)
                table = torch.zeros(len(sides), 2, dtype=torch.float64, device=device)
                totals = {side: row.unbind() for side, row in zip(sides, table, strict=True)}
                for each in (each for each in measured if sharing(each.member) is ranks):
                    for total, term in zip(totals[each.side], each[2:], strict=True):
                        total += term
                ranks.sum_(table)
                summed += [UpdateNorms(side, None, *row) for side, row in totals.items()]
        return summed
