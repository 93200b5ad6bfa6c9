"""What a back end offers to a step."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .. import _core
from .._bucket import Bucket, UpdateNorms
from .._state import State


class Operation(NamedTuple):
    """A part of a step that has passed all of its checks."""

    run: Callable[[], list[UpdateNorms] | None]
    scratch_bytes: int = 0
    """The most that PyTorch allocates while it runs. The step reserves that beforehand."""
    device: torch.device = torch.device("cpu")


class Backend(Protocol):
    """Every method may fail, and none changes a tensor. The operations that they return do."""

    name: str

    def checks_tensors(self, bucket: Bucket) -> bool:
        """Whether `prepare` checks this bucket's shapes, types and memory by itself."""

    def prepare(self, buckets: list[Bucket], measure: bool) -> list[Operation]:
        """Muon and AdamW, on the buckets' parameters."""

    # Muon in three parts, for matrices that travel between ranks.

    def prepare_momentum(self, blocks: Bucket, directions: list[Tensor] | None) -> Operation:
        """Updates the momenta, and writes the directions if there is a place for them."""

    def prepare_orthogonalize(
        self, options: _core.Options, directions: Tensor, updates: Tensor, states: list[State]
    ) -> Operation:
        """From a stack of directions, which it may overwrite, to a stack of scaled updates."""

    def prepare_update(self, blocks: Bucket, updates: list[Tensor], measure: bool) -> Operation:
        """Decays the weights, and subtracts the updates."""
