"""`adopt_state`: plans every parameter's new state, and only then changes the optimizer."""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from torch.optim import Optimizer

from .. import _core, _storage
from .._conversion import restarted, with_master_as, with_moments_as
from .._groups import parameter_label, positions_in, read_options, subgroups
from .._state import Schema, State, empty_state, schema
from .._tensors import widened
from .._wrappers import unwrap_optimizer
from . import readers
from .differences import Difference, find_differences
from .readers import OldEntry

_MOST_NAMES_SHOWN = 3


@dataclass
class Adoption:
    """What `adopt_state` did with each parameter, by name. It prints as a summary."""

    kept: list[str] = field(default_factory=list)
    """State copied as it was."""
    converted: list[str] = field(default_factory=list)
    """Averaged momentum turned into a sum."""
    reset: list[str] = field(default_factory=list)
    """Moved between Muon and AdamW, so starting afresh."""
    untouched: list[str] = field(default_factory=list)
    """The old optimizers had no state for these."""
    differences: list[str] = field(default_factory=list)
    """Where the next steps will differ from the old optimizers'."""

    def __str__(self) -> str:
        outcomes = ("kept", "converted", "reset", "untouched")
        lines = [
            f"{outcome} {len(names)}: {_some(names)}"
            for outcome in outcomes
            if (names := getattr(self, outcome))
        ]
        return "\n".join([*lines, *self.differences])


@torch.no_grad()
def adopt_state(optimizer: Optimizer, others: Sequence[Optimizer], reset_muon: bool) -> Adoption:
    old = _read_all(optimizer, others)
    adoption = Adoption()
    states: dict[Tensor, State] = {}
    differences: dict[Difference, list[str]] = defaultdict(list)
    adam_for_muon: list[str] = []
    groups, positions = enumerate(optimizer.param_groups), positions_in(optimizer.param_groups)
    for index, group in ((at, part) for at, whole in groups for part in subgroups(at, whole)):
        options = read_options(index, group)
        names = group.get("param_names")
        for position, parameter in enumerate(group["params"]):
            name = names[position] if names else parameter_label(index, group, position)
            entry = old.pop(parameter, None)
            wanted = schema(parameter, options)
            if entry is None or not entry.state:
                adoption.untouched.append(name)
            elif entry.algorithm != group["algorithm"]:
                adoption.reset.append(name)
                adam_for_muon += [name] * (entry.algorithm == "adamw")
                # A master weight survives, and a checkpoint with part of a state would be refused.
                master = _copy(entry, [e for e in wanted if e.name in _storage.MASTERS], name)
                states[parameter] = restarted(master, parameter, options, positions[id(parameter)])
            elif entry.algorithm == "muon" and entry.averaged:
                states[parameter] = _copy(_with_summed_momentum(entry, name), wanted, name)
                adoption.converted.append(name)
            else:
                states[parameter] = _copy(entry, wanted, name)
                adoption.kept.append(name)
            for difference in find_differences(entry, group):
                differences[difference].append(name)
    if adam_for_muon and not reset_muon:
        raise ValueError(
            f"Adam's moments cannot be read as Muon's momentum ({_some(adam_for_muon)}). Pass "
            "reset_muon=True to start these from zero momentum, or route them to AdamW."
        )
    if dropped := [str(tuple(p.shape)) for p, entry in old.items() if entry.state]:
        text = "the old optimizers also trained parameters that this one lacks"
        differences[Difference(text, warns=True)] = dropped

    lines = {f"{text} ({_some(names)})": warns for (text, warns), names in differences.items()}
    adoption.differences = list(lines)
    # Before the change, so that a warning turned into an error leaves all as it was.
    if serious := [line for line, warns in lines.items() if warns]:
        heading = "the run will not continue as under the old optimizers:"
        warnings.warn("\n  ".join([heading, *serious]), stacklevel=4)
    optimizer.state.update(states)
    return adoption


def _read_all(optimizer: Optimizer, others: Sequence[Optimizer]) -> dict[Tensor, OldEntry]:
    if not others:
        raise TypeError("adopt_state needs the old optimizers: adopt_state(muon, adamw)")
    ours = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    old: dict[Tensor, OldEntry] = {}
    for other in map(unwrap_optimizer, others):
        if not isinstance(other, Optimizer):
            raise TypeError(
                f"adopt_state takes live optimizers, not a {type(other).__name__}. For a "
                "checkpoint, build its optimizer on this model, load it there, and pass that."
            )
        entries = {entry.parameter: entry for entry in readers.read(other)}
        if ours.isdisjoint(entries):
            raise ValueError(
                f"the {type(other).__name__} holds none of this optimizer's parameters; build "
                "both on the same model object, not on copies"
            )
        if not old.keys().isdisjoint(entries):
            raise ValueError(
                f"the {type(other).__name__} holds parameters that an earlier optimizer holds "
                "too; pass one optimizer for each parameter"
            )
        old |= entries
    return old


def _copy(entry: OldEntry, wanted: Schema, label: str) -> State:
    """Copies of the old state tensors that are wanted, as a step expects them."""
    state: State = {}
    old, parameter = dict(entry.state), entry.parameter
    if _storage.moment_of(old, "max_exp_avg_sq") is None:
        # Our step cannot recover the largest moment of the past, but the present one bounds it.
        old |= {f"max_{n}": value for n, value in old.items() if n.startswith("exp_avg_sq")}
    old = with_master_as(with_moments_as(old, parameter, wanted), parameter, wanted)
    for each in wanted:
        name, shape = each.name, each.shape
        value = old.get(name)
        if value is None and not each.essential:
            continue
        value = None if value is None else torch.as_tensor(value)
        if value is None or list(value.shape) != shape:
            raise ValueError(f"{label}: the old optimizer has no {name} of shape {tuple(shape)}")
        state[name] = empty_state(parameter, each).copy_(value)
    return state


def _with_summed_momentum(entry: OldEntry, label: str) -> OldEntry:
    momentum = float(entry.options["momentum"])
    if not momentum < 1:
        raise ValueError(f"{label}: an average with momentum={momentum} has no matching sum")
    if (average := entry.state.get(_core.MOMENTUM)) is None:
        return entry
    summed = average.to(widened(entry.parameter.dtype)) / (1 - momentum)
    return replace(entry, state=entry.state | {_core.MOMENTUM: summed})


def _some(names: list[str]) -> str:
    more = len(names) - _MOST_NAMES_SHOWN
    return "; ".join(names[:_MOST_NAMES_SHOWN]) + (f"; and {more} more" if more > 0 else "")
