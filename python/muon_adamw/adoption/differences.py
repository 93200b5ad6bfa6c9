"""Where a group's options would make a parameter step differently from its old optimizer."""

from collections.abc import Iterator
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from .. import _core
from .._groups import Group, settings_of
from .readers import OldEntry, with_margin

# The user sets these by hand, and schedules move them: a difference is listed, but is no warning.
_TUNED_OPTIONS = ("lr", "weight_decay", "betas", "eps", "momentum")
# These are easy to miss, because their defaults differ between optimizers.
_ALGORITHM_OPTIONS = (
    *("lr_scale", "ns_coefficients", "ns_steps", "nesterov", "normuon_beta2", "cautious_decay"),
    *("muon_shape", "muon_split_sizes", "muon_transposed", "muon_interleaved"),
    *("ns_method", "amsgrad", "maximize"),
)
_NAMED_TABLES = ("jordan", "you", "polar_express", "cubic5")
_SCALES_BLIND_TO_TRANSPOSING = ("match_rms_adamw", "none")


class Difference(NamedTuple):
    text: str
    warns: bool


def find_differences(entry: OldEntry | None, group: Group) -> Iterator[Difference]:
    if entry is None:
        yield Difference("no old optimizer holds these; is a companion missing?", warns=True)
    elif entry.algorithm == group["algorithm"]:
        yield from _of_options(entry, settings_of(group))
    elif entry.state:
        # The move to Muon needs reset_muon=True, so it comes as no surprise.
        text = f"was on {entry.algorithm}, is on {group['algorithm']} with fresh state"
        yield Difference(text, warns=entry.algorithm == "muon")


def _of_options(entry: OldEntry, group: Group) -> Iterator[Difference]:
    for feature in entry.unmatched:
        yield Difference(f"the old optimizer {feature}", warns=True)
    for name in (*_ALGORITHM_OPTIONS, *_TUNED_OPTIONS):
        if name not in entry.options:
            continue
        old, new = (_plain(name, options, entry.parameter) for options in (entry.options, group))
        if not _same(old, new):
            yield Difference(f"was {name}={old!r}, is {new!r}", warns=name in _ALGORITHM_OPTIONS)


def _plain(name: str, options: Group, parameter: Tensor) -> Any:
    """An option's value, in one form for all the ways to say the same."""
    value = options[name]
    if name == "ns_coefficients":
        return _shortest_form(_table(value, options["ns_steps"]))
    if name == "muon_transposed":
        return value and options["lr_scale"] not in _SCALES_BLIND_TO_TRANSPOSING
    if name == "muon_shape":
        return None if value is None or tuple(value) == parameter.shape else tuple(value)
    return value.item() if isinstance(value, Tensor) else value


def _table(coefficients: Any, steps: int) -> list[tuple[float, ...]]:
    """A triple per step, with any margin on the input's norm folded into the first."""
    if not isinstance(coefficients, str):
        rows = [coefficients] * steps if isinstance(coefficients[0], Real) else coefficients
        return [tuple(map(float, row)) for row in rows]
    options = {"algorithm": "muon", "ns_coefficients": coefficients, "ns_steps": steps}
    margin, table = _core.Options(dict(_core.Options.defaults()) | options).coefficient_table()
    return with_margin(table, margin)


def _shortest_form(table: list[tuple[float, ...]]) -> Any:
    """What a user would pass as `ns_coefficients` to get this table."""
    for name in _NAMED_TABLES if len(table) == 5 else _NAMED_TABLES[:1]:
        if _same(table, _table(name, len(table))):
            return name
    return table[0] if len(set(table)) == 1 else table


def _same(old: Any, new: Any) -> bool:
    if old is None or new is None or isinstance(old, str) or isinstance(new, str):
        return bool(old == new)
    return np.shape(old) == np.shape(new) and np.allclose(old, new, rtol=1e-6, atol=0)
