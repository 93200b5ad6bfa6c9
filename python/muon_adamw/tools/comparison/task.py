"""The user's problem, and the two optimizers built for it on equal terms."""

import inspect
import itertools
import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from ...optimizer import AutoMuonAdamW, MuonAdamW
from ...routing import route
from ..training.loop import Loss, Metric, Trainer
from .batches import endless, first_tensor
from .criterion import Criterion
from .sweep import Trial

ADAMW = "AdamW"
HYBRIDS = {cls.__name__: cls for cls in (AutoMuonAdamW, MuonAdamW)}
# The winners are rerun on seeds 1, 2, 3 and so on.
TUNING_SEED = 0
BETAS = (0.9, 0.95)
_SHARED_OPTIONS = {"betas", "eps", "amsgrad"}
_ROUTING_OPTIONS = inspect.signature(route).parameters.keys()
_Score = TypeVar("_Score")


class DivergedError(Exception):
    """The user's loss failed because of what training had done to the weights."""


@dataclass(frozen=True)
class Task:
    """What all runs share. `compare` describes the fields."""

    make_model: Callable[[], nn.Module]
    batches: Callable[[str, int], Iterable[Any]]
    loss: Loss
    count_tokens: Callable[[Any], int] | None
    steps: int
    eval_batches: int
    device: torch.device
    options: Mapping[str, Any]
    metric: Metric | None
    criterion: Criterion

    def model(self, seed: int) -> nn.Module:
        seed_generators(seed)
        model = self.make_model()
        if not isinstance(model, nn.Module):
            raise ValueError(f"make_model returned {type(model).__name__}, not a torch.nn.Module")
        return model.to(self.device)

    def training_batches(self, seed: int) -> Iterator[Any]:
        seed_generators(seed)
        return endless(self.batches("train", seed))

    def tokens(self, batch: Any) -> int:
        """By default the first tensor's elements if they are token ids, or else its examples."""
        if self.count_tokens:
            return int(self.count_tokens(batch))
        first = first_tensor(batch)
        return first.numel() if first.dtype in (torch.int32, torch.int64) else len(first)

    def batch_size(self, batch: Any) -> int:
        """A batch's weight in a held-out loss. Not `tokens`, which would count padding."""
        return self.tokens(batch) if self.count_tokens else len(first_tensor(batch))

    @cached_property
    def held_out(self) -> dict[str, list[Any]]:
        """The batches that all runs are scored on: validation in tuning, test afterwards."""
        splits = {}
        for split in ("validation", "test"):
            seed_generators(TUNING_SEED)
            batches = self.batches(split, TUNING_SEED)
            splits[split] = list(itertools.islice(batches, self.eval_batches))
            if not splits[split]:
                raise ValueError(f'batches("{split}", seed) gave no batches')
        return splits

    def groups(self, model: nn.Module) -> list[dict[str, Any]]:
        """The hybrid's parameter groups."""
        routing = {key: self.options[key] for key in self.options.keys() & _ROUTING_OPTIONS}
        return list(route(model, **routing).param_groups)

    def trainer(self, optimizer: str, trial: Trial, seed: int) -> Trainer:
        model = self.model(seed)
        built = self._optimizer(optimizer, model, trial)
        return Trainer(model, built, self.guarded(self.loss), self.steps)

    def guarded(
        self, measure: Callable[[nn.Module, Any], _Score]
    ) -> Callable[[nn.Module, Any], _Score]:
        """Some losses raise on NaN. That is divergence if a new model can take the same batch."""

        def guarded(model: nn.Module, batch: Any) -> _Score:
            try:
                return measure(model, batch)
            except torch.OutOfMemoryError:
                raise
            except (ValueError, RuntimeError, AssertionError) as error:
                measure(self.model(TUNING_SEED).train(model.training), batch)
                raise DivergedError from error

        return guarded

    def _optimizer(self, name: str, model: nn.Module, trial: Trial) -> torch.optim.Optimizer:
        options: dict[str, Any] = {"betas": BETAS, **self.options}
        if HYBRIDS.get(name) is MuonAdamW:
            return MuonAdamW.from_model(model, **vars(trial), **options)
        by_decay: dict[float, list[Tensor]] = defaultdict(list)
        for group in self.groups(model):
            by_decay[group.get("weight_decay", trial.weight_decay)] += group["params"]
        groups = [{"params": params, "weight_decay": decay} for decay, params in by_decay.items()]
        if name == ADAMW:
            shared = {key: options[key] for key in options.keys() & _SHARED_OPTIONS}
            return torch.optim.AdamW(groups, lr=trial.lr, fused=True, **shared)
        return AutoMuonAdamW(groups, lr=trial.lr, model=model, **options)


def seed_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
