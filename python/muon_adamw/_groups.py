"""Builds parameter groups, and refuses those that could not be stepped correctly."""

import math
from collections.abc import Iterable, MutableSequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import _core, compat
from ._dtensors import flattened_by, sharding_fault
from ._state import Schema, dtype_of, schema
from ._tensors import FLOATS, find_shared_memory, on_host, storage_fault, widened

Group = dict[str, Any]

GEOMETRY_OPTIONS = ("muon_shape", "muon_split_sizes", "muon_transposed", "muon_interleaved")
AUTO = "auto"
ROUTES_KEY = "muon_routes"
"""In a group whose algorithm is `AUTO`: tuples of an algorithm, a geometry and positions."""
SCALE_KEY = "muon_lr_scale"
"""Where groups keep the option `lr_scale`. timm's schedulers multiply by an entry of that name."""
AUTO_DEFAULTS = {
    SCALE_KEY: "graft_adamw",
    "momentum": None,
    "master_weights": "auto",
    "state_dtype": "auto",
}
"""Where the options of `AutoMuonAdamW` differ from those of `MuonAdamW`."""
ScaleName = str  # Format-1 checkpoints of ZeroRedundancyOptimizer unpickle this name.


def build_defaults(keywords: dict[str, Any]) -> Group:
    """Every group option: the constructor's keywords over the core's defaults."""
    defaults = dict(_core.Options.defaults())
    del defaults["algorithm"]
    defaults["ns_dtype"] = FLOATS[defaults["ns_dtype"]]
    defaults[SCALE_KEY] = defaults.pop("lr_scale")
    for key in keywords.keys() - defaults.keys() - {"lr_scale"}:
        if key == "algorithm":
            raise TypeError("algorithm has no default; give it in each parameter group")
        raise TypeError(_core.Options.mistaken_name(key) or f"{key} is not an option of MuonAdamW")
    defaults.update(with_plain_values(keywords))
    move_scale_name(defaults)
    _parse(defaults | {"algorithm": "adamw"})
    return defaults


def group_label(index: int, group: Group) -> str:
    return f"group {index} ({group['name']!r})" if "name" in group else f"group {index}"


def parameter_label(index: int, group: Group, position: int) -> str:
    # ZeroRedundancyOptimizer gives each rank a part of a group's parameters, but all of the names.
    if zero := compat.calling_zero_optimizer():
        parameter, group = group["params"][position], zero.param_groups[index]
        position = next(at for at, p in enumerate(group["params"]) if p is parameter)
    names = group.get("param_names", ())
    name = repr(names[position]) if position < len(names) == len(group["params"]) else position
    return f"{group_label(index, group)}, parameter {name}"


def with_plain_values(group: Group) -> Group:
    """A copy without NumPy's or OmegaConf's types, which `torch.load` refuses by default."""

    def plain(value: Any) -> Any:
        if isinstance(value, np.generic | np.ndarray):
            return value.tolist()
        if isinstance(value, str):
            return str.__str__(value)
        if type(value) is tuple or isinstance(value, MutableSequence):
            return (tuple if type(value) is tuple else list)(map(plain, value))
        return value

    return {key: plain(value) for key, value in group.items()}


def move_scale_name(group: Group) -> None:
    if isinstance(group.get("lr_scale"), str):
        group[SCALE_KEY] = group.pop("lr_scale")


def settings_of(group: Group) -> Group:
    """The group's entries under the core's names."""
    settings, scale = dict(group), group.get("lr_scale")
    if scale is None or (isinstance(scale, Real | Tensor) and not isinstance(scale, bool)):
        settings["lr_scale"] = group.get(SCALE_KEY)
    if group.get("momentum", 0) is None and isinstance(betas := group.get("betas"), Iterable):
        settings["momentum"] = next(iter(betas), None)
    if is_auto(group):
        settings["algorithm"] = "muon"
    return settings


def is_auto(group: Group) -> bool:
    return ROUTES_KEY in group and str(group.get("algorithm")) == AUTO


def subgroups(index: int, group: Group) -> list[Group]:
    """The parts of a group that have one algorithm and one geometry. Most groups are one part."""
    if not is_auto(group):
        return [group]
    params, routes, parts = group["params"], group[ROUTES_KEY], []
    if (count := sum(len(route[-1]) for route in routes)) != len(params):
        raise ValueError(
            f"{group_label(index, group)} was routed with {count} parameters and now has "
            f"{len(params)}. If you changed them, call optimizer.reroute(). Otherwise it "
            + flattened_by("DeepSpeed's ZeRO or the like")
        )
    listed = [key for key in ("params", "param_names") if len(group.get(key, ())) == len(params)]
    for algorithm, *geometry, positions in routes or [("adamw", None, None, False, False, ())]:
        part = group | dict(zip(GEOMETRY_OPTIONS, geometry, strict=True))
        part.update({key: [group.get(key, ())[at] for at in positions] for key in listed})
        parts.append(part | {"algorithm": algorithm})
    return parts


def _parse(group: Group) -> _core.Options:
    # Reading a tensor from a device would wait for it. Back ends use it where it is.
    on_device = isinstance(lr := group.get("lr"), Tensor) and not lr.is_cpu and lr.numel() == 1
    return _core.Options(settings_of(group | {"lr": 0.0} if on_device else group))


def read_options(index: int, group: Group) -> _core.Options:
    """The group's options as they are now."""
    try:
        return _parse(group)
    except ValueError as error:
        raise ValueError(f"{group_label(index, group)}: {error}") from None


def follow_cycled_momentum(group: Group, options: _core.Options) -> bool:
    """PyTorch's cyclic schedulers write only `betas`. Returns whether `momentum` has changed.

    Muon's momentum follows `betas[0]` in a group that they have marked, until the user sets another
    value. `scheduled_momentum` is the last value that was not the user's.
    """
    momentum, scheduled = options.momentum, group.get("scheduled_momentum")
    if group.get("momentum") is None:  # It follows `betas[0]` anyway.
        return False
    if "max_momentum" not in group:
        group["scheduled_momentum"] = momentum
    elif isinstance(scheduled, float) and momentum == scheduled != options.betas[0]:
        group["momentum"] = group["scheduled_momentum"] = options.betas[0]
        return True
    return False


def at_rest(group: Group) -> Group:
    """The group, for uses that take no step. A schedule can leave a negative lr at its end."""
    lr = group.get("lr")
    is_number = isinstance(lr, Real) or (isinstance(lr, Tensor) and lr.numel() == 1)
    return group | {"lr": abs(group["lr"])} if is_number else group


def build_group(index: int, given: Group, defaults: Group) -> Group:
    """A complete and checked group. `given` is not changed."""
    if not isinstance(given, dict) or "params" not in given:
        raise TypeError(
            f"group {index} must be a dict with 'params' and 'algorithm'; or let "
            "MuonAdamW.from_model(model) route the parameters"
        )
    label = group_label(index, given)
    if "algorithm" not in given:
        raise ValueError(
            f"{label} has no algorithm; pass groups like {{'params': ..., 'algorithm': 'muon'}} "
            "or 'adamw', let MuonAdamW.from_model(model) route the parameters, or use "
            "AutoMuonAdamW, which routes any group"
        )
    if mistakes := [text for key in given if (text := _core.Options.mistaken_name(str(key)))]:
        raise ValueError(f"{label}: {'; '.join(mistakes)}")

    group = with_plain_values(given | read_params(label, given["params"]))
    group = dict.fromkeys(_core.COUNTERS, 0) | defaults | group
    move_scale_name(group)
    group[_core.FORMAT_KEY] = _core.FORMAT_VERSION
    options = read_options(index, group)
    if options.algorithm == "muon":
        group.setdefault("scheduled_momentum", options.momentum)
    positions = {id(parameter): position for position, parameter in enumerate(group["params"])}
    for part in subgroups(index, group):
        part_options = options if part is group else read_options(index, part)
        for parameter in part["params"]:
            # Like AdamW, an automatic group takes a frozen parameter of any kind.
            if part is group or parameter.requires_grad:
                check_member(index, group, positions[id(parameter)], part_options)
    return group


def check_member(index: int, group: Group, position: int, options: _core.Options) -> None:
    try:
        check_parameter(parameter := group["params"][position], options)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{parameter_label(index, group, position)}: {error}") from None
    # `from_pretrained` maps its file into memory, and some files put tensors at odd addresses.
    if on_host(parameter) and parameter.data_ptr() % parameter.element_size():
        parameter.data = parameter.data.clone()


def read_params(label: str, params: Any) -> Group:
    if isinstance(params, set | frozenset):
        raise TypeError(f"{label}: a set has no order for checkpoints to rely on; use a list")
    entries = [params] if isinstance(params, Tensor) else list(params)
    named = [entry for entry in entries if isinstance(entry, tuple) and len(entry) == 2]
    if not named:
        return {"params": entries}
    if len(named) < len(entries):
        raise ValueError(f"{label}: only some parameters have names; name all of them or none")
    return {"params": [tensor for _, tensor in named], "param_names": [name for name, _ in named]}


def check_parameter(
    parameter: object, options: _core.Options, was_accepted: bool = False
) -> Schema:
    """Returns its schema, which also checks its geometry."""
    if not isinstance(parameter, Tensor):
        raise TypeError(f"it is a {type(parameter).__name__}; pass tensors")
    if torch.nn.parameter.is_lazy(parameter):
        raise ValueError("it is lazy and has no shape yet; run one forward pass first")
    if fault := storage_fault(parameter) or sharding_fault(parameter):
        raise ValueError(f"it {fault}")
    if parameter.is_complex() and options.algorithm == "muon":
        raise ValueError(f"it is {parameter.dtype}, and Muon is for real matrices; use 'adamw'")
    if parameter.is_complex() and options.state_dtype in ("bfloat16", "int8"):
        raise ValueError(
            f"it is {parameter.dtype}, whose moments cannot be stored in {options.state_dtype}; "
            "give it a group with state_dtype=None"
        )
    if was_accepted and parameter.ndim == 1 and options.algorithm == "muon":
        library = "DeepSpeed's ZeRO or the like, after the optimizer was built"
        raise ValueError(f"it {flattened_by(library)}")
    if was_accepted and parameter.is_inference() and not torch.is_inference_mode_enabled():
        raise ValueError("it was made under inference_mode, so it is read-only; use a clone of it")
    if not (parameter.is_leaf or parameter.retains_grad):
        raise ValueError("it is not a leaf, so it gets no gradient; pass the tensor it came from")
    if parameter.dtype != widened(parameter.dtype) and not options.master_weights:
        raise ValueError(
            f"it is {parameter.dtype}, in which small updates round away; pass "
            "master_weights=True, or 'auto' for less memory, or convert the model to float32"
        )
    if _core.may_overlap_itself(parameter.shape, parameter.stride()):
        raise ValueError("its elements share memory, as after expand(); use a clone of it")
    return schema(parameter, options)


def check_distinct(groups: list[Group]) -> None:
    """Refuses parameters that would be updated twice."""

    def refuse(places: list[tuple[int, int]], problem: str) -> ValueError:
        first, second = (parameter_label(index, groups[index], at) for index, at in places)
        return ValueError(f"{first} and {second} {problem}")

    seen: dict[int, tuple[int, int]] = {}
    for index, group in enumerate(groups):
        for position, parameter in enumerate(group["params"]):
            place = (index, position)
            if (earlier := seen.setdefault(id(parameter), place)) != place:
                raise refuse([earlier, place], "are the same tensor, given twice; list it once")
    params = [parameter for group in groups for parameter in group["params"]]
    if pair := find_shared_memory(params):
        raise refuse(
            [seen[id(params[at])] for at in pair],
            "share memory, which would be updated twice; make them one Parameter, or clone",
        )


def state_bytes(groups: list[Group]) -> int:
    """The size of the state that steps would give the trainable parameters."""
    total = 0
    for index, group in enumerate(groups):
        for part in subgroups(index, group):
            options = read_options(index, at_rest(part))
            for p in (p for p in part["params"] if p.requires_grad and not storage_fault(p)):
                total += sum(
                    math.prod(e.shape) * dtype_of(p, e).itemsize for e in schema(p, options)
                )
    return total


def positions_in(groups: list[Group]) -> dict[int, int]:
    """By its identity, each parameter's position among those of all groups."""
    params = (parameter for group in groups for parameter in group["params"])
    return {id(parameter): position for position, parameter in enumerate(params)}


def step_counter(groups: list[Group], key: str) -> int:
    """A counter of the whole optimizer. Each group repeats it, because checkpoints keep groups."""
    return max((int(group[key]) for group in groups), default=0)
