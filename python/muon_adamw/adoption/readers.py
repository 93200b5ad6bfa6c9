"""Reads other optimizers: each parameter's state, and the options of ours that do the same."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from .. import _core
from .._groups import Group, settings_of, subgroups

_JORDANS_CLASSES = ("Muon", "MuonWithAuxAdam", "SingleDeviceMuon", "SingleDeviceMuonWithAuxAdam")
_TORCH_SCALES = {None: "original", "spectral_unclamped": "spectral"}
_TIMM_SCALES = {None: "none", "rms_to_rms": "spectral"}


@dataclass(frozen=True)
class OldEntry:
    """One parameter, as another optimizer holds it."""

    parameter: Tensor
    algorithm: str
    state: dict[str, Any]
    """Empty before its first step."""
    options: dict[str, Any]
    """In our names."""
    averaged: bool = True
    """Whether Muon's momentum is an average, and not a sum."""
    unmatched: Sequence[str] = ()
    """What it does that no option of ours does."""


def read(optimizer: Optimizer) -> Iterator[OldEntry]:
    """Go by class, since summed and averaged momentum look alike and share a name."""
    for kind in type(optimizer).__mro__:
        module = sys.modules.get(kind.__module__)
        if kind is torch.optim.Muon:
            return _torch_muon(optimizer)
        if kind is torch.optim.Adam:  # AdamW is a subclass.
            return _torch_adam(optimizer)
        if (kind.__module__, kind.__name__) == ("timm.optim.muon", "Muon"):
            return _timm(optimizer, module)
        # Many files are called muon.py. Those with muon_update are Keller Jordan's, and average.
        if kind.__name__ in _JORDANS_CLASSES and hasattr(module, "muon_update"):
            return _jordan(optimizer, distributed=not kind.__name__.startswith("SingleDevice"))
    if all(_core.FORMAT_KEY in group for group in optimizer.param_groups):
        return _ours(optimizer)
    kind = type(optimizer)
    raise ValueError(
        f"adopt_state does not know the state of {kind.__module__}.{kind.__qualname__}. It reads "
        "torch.optim.Muon, AdamW and Adam, muon-optimizer's classes, timm's Muon and MuonAdamW. "
        "Leave this one out, and its parameters start with fresh state."
    )


def _entries(optimizer: Optimizer) -> Iterator[tuple[Group, Tensor, dict[str, Any]]]:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            yield group, parameter, optimizer.state.get(parameter, {})


def _pick(group: Group, *names: str) -> dict[str, Any]:
    return {name: group[name] for name in ("lr", "weight_decay", *names)}


def _muon_options(group: Group, **options: Any) -> dict[str, Any]:
    """What every other Muon does unless it says otherwise."""
    usual = {"maximize": False, "normuon_beta2": None, "cautious_decay": False}
    whole = {"muon_split_sizes": None, "muon_transposed": False}
    return _pick(group, "momentum") | usual | whole | {"ns_method": "quintic"} | options


def _adamw_options(group: Group, **options: Any) -> dict[str, Any]:
    return _pick(group, "betas", "eps") | {"amsgrad": False, "maximize": False} | options


def _torch_muon(optimizer: Optimizer) -> Iterator[OldEntry]:
    for group, parameter, state in _entries(optimizer):
        options = _muon_options(
            group,
            **_pick(group, "nesterov", "ns_steps", "ns_coefficients"),
            lr_scale=_TORCH_SCALES.get(group["adjust_lr_fn"], group["adjust_lr_fn"]),
            muon_shape=tuple(parameter.shape),
        )
        yield OldEntry(parameter, "muon", state, options)


def _torch_adam(optimizer: Optimizer) -> Iterator[OldEntry]:
    for group, parameter, state in _entries(optimizer):
        options = _adamw_options(group, **_pick(group, "amsgrad", "maximize"))
        coupled = group["weight_decay"] and not group["decoupled_weight_decay"]
        unmatched = ["added its weight decay to the gradient"] if coupled else []
        yield OldEntry(parameter, "adamw", state, options, unmatched=unmatched)


def _jordan(optimizer: Optimizer, distributed: bool) -> Iterator[OldEntry]:
    for group in optimizer.param_groups:
        for index, parameter in enumerate(group["params"]):
            state = optimizer.state.get(parameter, {})
            if not group.get("use_muon", True):
                yield OldEntry(parameter, "adamw", state, _adamw_options(group))
                continue
            if distributed and dist.is_available() and dist.is_initialized():
                state = _from_owner(parameter, state, owner=index % dist.get_world_size())
            options = _muon_options(
                group,
                nesterov=True,
                ns_steps=5,
                ns_coefficients="jordan",
                lr_scale="original",
                muon_shape=tuple(parameter.shape) if parameter.ndim == 3 else _flat(parameter),
            )
            yield OldEntry(parameter, "muon", state, options)


def _from_owner(parameter: Tensor, state: dict[str, Any], owner: int) -> dict[str, Tensor]:
    """The distributed classes keep each momentum on one rank only, assigned round-robin."""
    momentum = parameter.new_zeros(parameter.shape)
    if state:
        momentum.copy_(state[_core.MOMENTUM])
    dist.broadcast(momentum, owner)
    return {_core.MOMENTUM: momentum}


def _timm(optimizer: Optimizer, module: Any) -> Iterator[OldEntry]:
    for group, parameter, state in _entries(optimizer):
        if "use_muon" not in state:  # It chooses the algorithm at the first step.
            yield OldEntry(parameter, "undecided", {}, {})
        elif not state["use_muon"]:
            options = _adamw_options(group, lr=group["lr"] * group.get("fallback_lr_scale", 1.0))
            unmatched = ["ran NAdamW in place of AdamW"] if group["nesterov"] else []
            yield OldEntry(parameter, "adamw", state, options, unmatched=unmatched)
        else:
            options = _muon_options(
                group,
                **_pick(group, "nesterov", "ns_steps"),
                ns_coefficients=_timm_table(group, module),
                lr_scale=_TIMM_SCALES.get(group["adjust_lr_fn"], group["adjust_lr_fn"]),
                muon_shape=_flat(parameter),
            )
            features = {
                "ran AdaMuon, whose second moment is dropped": group.get("algo") == "adamuon",
                "used scale_eps": group.get("scale_eps"),
                'used conv_mode="batched"': group["conv_mode"] == "batched" and parameter.ndim > 2,
            }
            unmatched = [feature for feature, used in features.items() if used]
            yield OldEntry(parameter, "muon", state, options, unmatched=unmatched)


def _timm_table(group: Group, module: Any) -> list[tuple[float, ...]]:
    """A triple per step: timm cuts its table short, or repeats the last triple."""
    table = module.resolve_ns_coefficients(group["ns_coefficients"], module._COEFFICIENTS)
    steps = group["ns_steps"]
    return with_margin((table + table[-1:] * steps)[:steps], group["safety_factor"])


def with_margin(table: Sequence[Sequence[float]], margin: float) -> list[tuple[float, ...]]:
    """Dividing the input by `margin` times its norm is the same as a gentler first step."""
    first = [(a / margin, b / margin**3, c / margin**5) for a, b, c in table[:1]]
    return [*first, *map(tuple, table[1:])]


def _flat(parameter: Tensor) -> tuple[int, int]:
    return parameter.shape[0], parameter.shape[1:].numel()


def _ours(optimizer: Optimizer) -> Iterator[OldEntry]:
    for index, group in enumerate(optimizer.param_groups):
        for part in subgroups(index, group):
            for p in part["params"]:
                state = optimizer.state.get(p, {})
                yield OldEntry(p, part["algorithm"], state, settings_of(part), averaged=False)
