"""What runs are judged by: the loss, or the user's metric."""

from dataclasses import dataclass
from typing import Protocol


class Scores(Protocol):
    @property
    def loss(self) -> float: ...

    @property
    def metric(self) -> float | None: ...


@dataclass(frozen=True)
class Criterion:
    name: str
    higher_is_better: bool

    @classmethod
    def of(cls, metric: object, higher_is_better: bool | None) -> "Criterion":
        """Checks these two arguments of `compare`."""
        if metric is None:
            if higher_is_better is not None:
                raise ValueError("higher_is_better describes a metric; pass metric too")
            return LOSS
        if not callable(metric):
            raise ValueError(f"metric must be a function of the model and a batch, not {metric!r}")
        if not isinstance(higher_is_better, bool):
            raise ValueError(
                "say which way the metric is better: higher_is_better=True, as for accuracy, or "
                "False, as for an error"
            )
        name = str(getattr(metric, "__name__", "")).strip("_")
        is_telling = name.isidentifier() and name != LOSS.name
        return cls(name.replace("_", " ") if is_telling else "metric", higher_is_better)

    @property
    def sign(self) -> int:
        """Times a value, it gives one for which lower is better."""
        return -1 if self.higher_is_better else 1

    def value(self, scores: Scores) -> float:
        return scores.loss if self == LOSS or scores.metric is None else scores.metric

    def for_race(self, target_loss: float | None) -> "Criterion":
        """A race to a given loss is about the loss, whatever else is measured."""
        return self if target_loss is None else LOSS


LOSS = Criterion("loss", higher_is_better=False)
