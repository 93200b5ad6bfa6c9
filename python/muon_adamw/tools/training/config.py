"""The options of `muon-adamw train`, and their defaults."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RunConfig:
    """What a run of `train` was asked to do."""

    text: str | None = None
    steps: int = 500
    lr: float = 0.01
    weight_decay: float = 0.1
    seed: int = 0
