"""The Rust core's CPU kernels, on PyTorch's tensors in place."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from .. import _core
from .._bucket import Bucket, UpdateNorms
from .._state import State
from .._tensors import NAMES
from . import adamw
from .protocol import Operation

_WEIGHT_STATE = (_core.MASTER, _core.REMAINDER, _core.ROUNDING_COUNTER)
_MOMENTUM_STATE = (_core.MOMENTUM, _core.ROUNDING_COUNTER)


class NativeBackend:
    name = "native"

    def __init__(self) -> None:
        self.cpu = _core.Cpu()

    def checks_tensors(self, bucket: Bucket) -> bool:
        return _has_kernel(bucket)

    def prepare(self, buckets: list[Bucket], measure: bool) -> list[Operation]:
        own = list(filter(_has_kernel, buckets))
        others = [adamw.prepare(bucket, measure) for bucket in buckets if not _has_kernel(bucket)]
        jobs = [
            _core.Jobs.step(b.options, b.grad_views, b.views(b.params, "weight"), *_state(b))
            for b in own
        ]
        return [self._prepare(jobs, own * measure), *others]

    def prepare_momentum(self, blocks: Bucket, directions: list[Tensor] | None) -> Operation:
        places = None if directions is None else blocks.views(directions, "direction")
        dtype, state = NAMES[blocks.state_dtype], _state(blocks, _MOMENTUM_STATE)
        jobs = _core.Jobs.accumulate(blocks.options, dtype, blocks.grad_views, places, *state)
        return self._prepare([jobs])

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
        tensors = views(directions, "data"), views(updates, "result")
        return self._prepare([_core.Jobs.orthogonalize(options, *tensors, state)])

    def prepare_update(self, blocks: Bucket, updates: list[Tensor], measure: bool) -> Operation:
        views = blocks.views(updates, "update"), blocks.views(blocks.params, "weight")
        jobs = _core.Jobs.apply(blocks.options, *views, *_state(blocks, _WEIGHT_STATE))
        return self._prepare([jobs], [blocks] * measure)

    def _prepare(self, jobs: list[_core.Jobs], measured: Sequence[Bucket] = ()) -> Operation:
        prepared = self.cpu.prepare(jobs, bool(measured), torch.get_num_threads())

        def run() -> list[UpdateNorms]:
            return [b.norms(*norms) for norms, b in zip(prepared.run(), measured, strict=False)]

        return Operation(run)


def _has_kernel(bucket: Bucket) -> bool:
    """What `torch.optim.AdamW` could step goes to PyTorch's kernel, and keeps its bits."""
    return bucket.algorithm == "muon" or bucket.is_compact


def _state(
    bucket: Bucket, prefixes: tuple[str, ...] = ("",)
) -> tuple[dict[str, _core.Tensors], list[int]]:
    names = (name for name in bucket.state_names if name.startswith(prefixes))
    return {name: bucket.views(bucket.state(name), name) for name in names}, bucket.offsets or []
