"""The Rust core's CPU kernels, on PyTorch's tensors in place."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from .. import _core
from .._bucket import Bucket, UpdateNorms
from .._state import State
from . import adamw
from .protocol import Operation


class NativeBackend:
    name = "native"

    def __init__(self) -> None:
        self.cpu = _core.Cpu()

    def checks_tensors(self, bucket: Bucket) -> bool:
        return bucket.algorithm == "muon" and not bucket.has_masters

    def prepare(self, buckets: list[Bucket], measure: bool) -> list[Operation]:
        muon = [bucket for bucket in buckets if bucket.algorithm == "muon"]
        others = [adamw.prepare(b, measure) for b in buckets if b.algorithm != "muon"]
        jobs = [
            _core.Jobs(
                bucket.options,
                bucket.grad_views,
                bucket.views(bucket.weights, "weight"),
                {
                    n: bucket.views(bucket.state(n), n)
                    for n in bucket.state_names
                    if n != _core.MASTER
                },
            )
            for bucket in muon
        ]
        return [self._prepare(jobs, muon * measure), *others]

    def prepare_masters(self, buckets: list[Bucket]) -> tuple[list[Operation], list[Operation]]:
        pairs = [(b.views(b.params, "weight"), b.views(b.weights, _core.MASTER)) for b in buckets]
        masters, threads = _core.Masters(pairs), torch.get_num_threads()
        take = Operation(lambda: masters.take_outside_writes(threads))
        return [take], [Operation(lambda: masters.round_into_parameters(threads))]

    def prepare_momentum(self, blocks: Bucket, directions: list[Tensor] | None) -> Operation:
        momenta = blocks.views(blocks.state(_core.MOMENTUM), _core.MOMENTUM)
        places = None if directions is None else blocks.views(directions, "direction")
        return self._prepare(
            [_core.Jobs.accumulate(blocks.options, blocks.grad_views, momenta, places)]
        )

    def prepare_orthogonalize(
        self,
        options: _core.Options,
        directions: Iterable[Tensor],
        updates: Iterable[Tensor],
        states: list[State],
    ) -> Operation:
        def views(tensors: Iterable[Tensor], role: str) -> _core.Tensors:
            return _core.Tensors([*tensors], role, lambda _: "matrix")

        state = {name: views((each[name] for each in states), name) for name in states[0]}
        jobs = _core.Jobs(options, views(directions, "data"), views(updates, "result"), state)
        return self._prepare([jobs])

    def prepare_update(self, blocks: Bucket, updates: list[Tensor], measure: bool) -> Operation:
        views = blocks.views(updates, "update"), blocks.views(blocks.weights, "weight")
        return self._prepare([_core.Jobs.apply(blocks.options, *views)], [blocks] * measure)

    def _prepare(self, jobs: list[_core.Jobs], measured: Sequence[Bucket] = ()) -> Operation:
        prepared = self.cpu.prepare(jobs, bool(measured), torch.get_num_threads())

        def run() -> list[UpdateNorms]:
            return [b.norms(*norms) for norms, b in zip(prepared.run(), measured, strict=False)]

        return Operation(run)
