"""The rule for "better" and "worse". It was fixed before any run of a contestant."""

import math
import statistics
from collections.abc import Sequence
from enum import Enum

DEVIATIONS = 2


class Verdict(Enum):
    BETTER = "better"
    LEVEL = "level"
    WORSE = "worse"
    DIVERGED = "diverged"
    # One seed says nothing of the noise, so these two give only the sign.
    AHEAD = "ahead"
    BEHIND = "behind"


def judge(ours: Sequence[float], adamw: Sequence[float]) -> Verdict:
    """Takes a cost for each seed: lower is better, and infinite is diverged.

    Only AdamW's spread excuses a deficit, so that an unstable contestant cannot hide behind its
    own. A lead must exceed both spreads.
    """
    failures, adamw_failures = (sum(map(math.isinf, costs)) for costs in (ours, adamw))
    if failures > adamw_failures:
        return Verdict.DIVERGED
    if adamw_failures:
        return Verdict.BETTER if failures < adamw_failures else Verdict.LEVEL
    deficit = statistics.fmean(ours) - statistics.fmean(adamw)
    if len(adamw) == 1:
        return Verdict.AHEAD if deficit < 0 else Verdict.BEHIND
    if deficit > DEVIATIONS * statistics.stdev(adamw):
        return Verdict.WORSE
    if -deficit > DEVIATIONS * max(statistics.stdev(adamw), statistics.stdev(ours)):
        return Verdict.BETTER
    return Verdict.LEVEL
