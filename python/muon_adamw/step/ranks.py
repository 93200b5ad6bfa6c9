"""The parts of a step that depend on how many processes take it."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from .._bucket import Bucket, UpdateNorms
from ..backends import Backends
from ..backends.protocol import Operation
from .nonfinite import Place, Scan
from .signals import DeferredSignals


class Vote(NamedTuple):
    """What a rank has found. After `agree`, what holds for all of them."""

    measures: bool
    """Whether the update is to be measured: some rank wants that, and none is idle."""
    is_idle: bool
    nonfinite: Sequence[Place] = ()
    needs_measuring_again: bool = False
    """Whether some rank has not prepared to measure."""


class Ranks:
    """A single process. `distributed` overrides this for many."""

    def raising_together(self, signals: DeferredSignals) -> AbstractContextManager[None]:
        """An exception in this block is raised on all ranks."""
        return nullcontext()

    def localize(self, buckets: list[Bucket], signals: DeferredSignals) -> list[Bucket]:
        """The plain tensors that this rank holds."""
        return buckets

    def prepare(self, buckets: list[Bucket], backends: Backends, measure: bool) -> list[Operation]:
        """The update of the buckets' `weights`."""
        sorted_out = backends.sort(buckets).items()
        return [each for backend, own in sorted_out for each in backend.prepare(own, measure)]

    def agree(self, vote: Vote, scan: Scan, signals: DeferredSignals) -> Vote:
        """The step's one wait for the device."""
        return vote._replace(nonfinite=scan.read())

    def sum_norms(self, measured: list[UpdateNorms]) -> list[UpdateNorms]:
        """Terms that add up to each group's norms over all ranks."""
        return measured
