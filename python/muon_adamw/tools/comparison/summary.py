"""From the final runs to figures with a spread, and a verdict."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from .criterion import LOSS, Criterion
from .run import Point, Run
from .sweep import Trial
from .task import ADAMW

# A difference counts when it is over this many times the larger standard deviation.
SPREADS_TO_WIN = 2
_STEADY_TIMING_RATIO = 1.25


@dataclass(frozen=True)
class MeanStd:
    """A mean and sample standard deviation over `count` seeds."""

    mean: float
    deviation: float
    count: int

    @classmethod
    def of(cls, sample: Sequence[float]) -> "MeanStd":
        deviation = statistics.stdev(sample) if len(sample) > 1 else 0.0
        return cls(statistics.fmean(sample), deviation, len(sample))

    def __format__(self, spec: str) -> str:
        """By default, rounds to the second digit of the deviation."""
        if not spec:
            digits = 1 - math.floor(math.log10(self.deviation)) if self.deviation else -1
            spec = f".{digits}f" if 0 <= digits <= 6 else ".4g"
        mean = format(self.mean, spec)
        return f"{mean} ± {self.deviation:{spec}}" if self.count > 1 else mean

    def differs_from(self, other: "MeanStd") -> bool:
        return abs(self.mean - other.mean) > SPREADS_TO_WIN * max(self.deviation, other.deviation)


@dataclass(frozen=True)
class OptimizerSummary:
    """How one optimizer did with its best trial. Scores leave out the seeds that diverged."""

    best: Trial
    trials: int
    seeds: int
    diverged_seeds: int
    loss: MeanStd | None
    tokens_to_target: MeanStd | None
    seconds_to_target: MeanStd | None
    metric: MeanStd | None

    def score(self, criterion: Criterion) -> MeanStd | None:
        return self.loss if criterion == LOSS else self.metric


@dataclass(frozen=True)
class Summary:
    """`winner` is None when the difference is within the spread, or when a final run diverged."""

    winner: str | None
    verdict: str
    standings: dict[str, OptimizerSummary]


def summarise(
    runs: Sequence[Run],
    target_loss: float | None,
    unsettled: Sequence[str],
    criterion: Criterion = LOSS,
) -> Summary:
    """Without `target_loss`, the target of each seed is AdamW's final score on that seed."""
    race = criterion.for_race(target_loss)
    targets = {
        run.seed: race.value(run) if target_loss is None else target_loss
        for run in runs
        if run.is_final and run.optimizer == ADAMW and (target_loss is not None or not run.diverged)
    }
    hybrid = next(run.optimizer for run in runs if run.optimizer != ADAMW)
    standings = {
        name: _optimizer_summary([run for run in runs if run.optimizer == name], targets, race)
        for name in (ADAMW, hybrid)
    }
    winner, verdict = _judge_scores(standings, hybrid, criterion)
    sentences = [verdict, *_judge_time(standings, hybrid, describe_target(target_loss, criterion))]
    sentences += _judge_timing(runs)
    sentences += [
        f"Tuning stopped before {name}'s best trial was inside its grid, so it may do better."
        for name in unsettled
    ]
    return Summary(winner, " ".join(sentences), standings)


def describe_target(loss: float | None, criterion: Criterion) -> str:
    return f"AdamW's final {criterion.name}" if loss is None else f"a loss of {loss:g}"


def _first_crossing(
    curve: Sequence[Point], target: float, race: Criterion
) -> tuple[float, float] | None:
    """The tokens and seconds at which the curve first is as good as `target`, interpolated."""
    for last, point in pairwise([*curve[:1], *curve]):
        before, after = race.value(last), race.value(point)
        if race.sign * after <= race.sign * target:
            share = 0 if last is point else (before - target) / (before - after)
            return (
                last.tokens + share * (point.tokens - last.tokens),
                last.seconds + share * (point.seconds - last.seconds),
            )
    return None


def _optimizer_summary(
    runs: Sequence[Run], targets: dict[int, float], race: Criterion
) -> OptimizerSummary:
    finals = [run for run in runs if run.is_final]
    crossings = [
        crossing
        for run in finals
        if run.seed in targets and (crossing := _first_crossing(run.curve, targets[run.seed], race))
    ]
    losses = [run.loss for run in finals if not run.diverged]
    metrics = [run.metric for run in finals if run.metric is not None]
    return OptimizerSummary(
        best=finals[0].trial,
        trials=len(runs) - len(finals),
        seeds=len(finals),
        diverged_seeds=sum(run.diverged for run in finals),
        loss=MeanStd.of(losses) if losses else None,
        tokens_to_target=MeanStd.of([tokens for tokens, _ in crossings]) if crossings else None,
        seconds_to_target=MeanStd.of([seconds for _, seconds in crossings]) if crossings else None,
        metric=MeanStd.of(metrics) if metrics else None,
    )


def _judge_scores(
    standings: dict[str, OptimizerSummary], name: str, criterion: Criterion
) -> tuple[str | None, str]:
    adamw, hybrid = standings[ADAMW], standings[name]
    ours, theirs = hybrid.score(criterion), adamw.score(criterion)
    if adamw.diverged_seeds or hybrid.diverged_seeds or not (ours and theirs):
        return None, (
            f"No winner: with their best trials, {ADAMW} diverged on {adamw.diverged_seeds} of "
            f"{adamw.seeds} seeds and {name} on {hybrid.diverged_seeds}."
        )
    figures = (
        f"Held-out {criterion.name} over {adamw.seeds} seeds is {ours} for {name} and "
        f"{theirs} for {ADAMW}."
    )
    if not ours.differs_from(theirs):
        return None, f"No winner: the difference is within the spread of seeds. {figures}"
    winner = name if criterion.sign * ours.mean < criterion.sign * theirs.mean else ADAMW
    return winner, f"{winner} wins at equal tokens. {figures}"


def _judge_time(standings: dict[str, OptimizerSummary], name: str, target: str) -> list[str]:
    adamw, hybrid = standings[ADAMW], standings[name]
    if adamw.diverged_seeds or hybrid.diverged_seeds:
        return []
    ours, theirs = hybrid.seconds_to_target, adamw.seconds_to_target
    our_tokens, their_tokens = hybrid.tokens_to_target, adamw.tokens_to_target
    reached, reached_by_adamw = (spread.count if spread else 0 for spread in (ours, theirs))
    always_reached = reached == reached_by_adamw == adamw.seeds
    if not (always_reached and ours and theirs and our_tokens and their_tokens):
        return [
            f"{name} reached {target} on {reached} of {hybrid.seeds} seeds, "
            f"and {ADAMW} on {reached_by_adamw}."
        ]
    tokens = our_tokens.mean / their_tokens.mean
    sentences = [
        f"{name} reached {target} with {tokens:.0%} of {ADAMW}'s tokens, "
        f"in {ours.mean / theirs.mean:.0%} of its time."
    ]
    if not ours.differs_from(theirs):
        sentences.append("The difference in time is within the spread of seeds.")
    elif ours.mean > theirs.mean:
        sentences.append(f"{ADAMW} wins on wall-clock time.")
    return sentences


def _judge_timing(runs: Sequence[Run]) -> list[str]:
    """Forward and backward passes are the same work in every run, so they show a busy machine."""
    times = [run.model_seconds for run in runs if run.is_final and not run.diverged]
    if not times or max(times) <= _STEADY_TIMING_RATIO * min(times):
        return []
    return [
        f"The times are unreliable: the same model took up to {max(times) / min(times):.1f} times "
        "as long in one run as in another. Was the machine busy?"
    ]
