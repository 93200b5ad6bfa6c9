"""What `torch.distributed.checkpoint` needs of an optimizer, and a reader for its folders."""

from __future__ import annotations

from collections import defaultdict
from os import PathLike
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .. import _core
from .._conversion import conformed
from .._groups import SCALE_KEY, Group, at_rest, positions_in, read_options, subgroups
from .._state import empty_scales, is_cut_between_blocks, schema
from ..distributed.context import is_running
from ..routing.tree import read_tree
from .flattened_groups import merge
from .loaded_state import REMAINDER_IN_TRANSIT
from .migration import NEWER_THAN_FORMAT_2

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

_NEWER_THAN_FORMAT_1 = (
    *("logical_group", "routing_version", "scheduled_momentum", "lr_scale"),
    *NEWER_THAN_FORMAT_2,
)


def adapt(groups: list[Group], checkpoint: dict[str, Any], options: Any) -> None:
    """That library needs state for every trainable parameter, and cannot gather a dtype.

    It also refuses a folder that lacks any of our keys. So the entries that earlier formats lacked
    travel inside one that they had. The flattened layout needs every live key, so there an empty
    dict, which the library neither writes nor asks a folder for, keeps the place of each.
    """
    state, positions = checkpoint["state"], positions_in(groups)
    for index, (group, saved) in enumerate(zip(groups, checkpoint["param_groups"], strict=True)):
        group_options = read_options(index, at_rest(group))
        saved["ns_dtype"] = group_options.ns_dtype
        if "state_dtype" in saved:
            saved["state_dtype"] = group_options.state_dtype
        is_flattened = options.flatten_optimizer_state_dict
        packed = list(NEWER_THAN_FORMAT_2 if is_flattened else _NEWER_THAN_FORMAT_1)
        if is_flattened and "differentiable" in saved:
            packed.remove("capturable")  # `AutoMuonAdamW` has always had AdamW's keys.
        newer = tuple((key, saved.pop(key)) for key in packed if key in saved)
        saved[_core.FORMAT_KEY] = (saved[_core.FORMAT_KEY], newer)
        if is_flattened:
            saved.update({key: {} for key, _ in newer})
        else:
            saved["lr_scale"] = group_options.lr_scale
            del saved[SCALE_KEY]
        keys = dict(zip(map(id, group["params"]), saved["params"], strict=True))
        for part in subgroups(index, group):
            part_options = read_options(index, at_rest(part))
            for p in (p for p in part["params"] if p.requires_grad):
                key, entries = keys[id(p)], schema(p, part_options)
                position = positions[id(p)]
                state[key] = conformed(state.get(key, {}), p, part_options, entries, position)
                if (remainder := state[key].get(_core.REMAINDER)) is not None:
                    state[key][_core.REMAINDER] = remainder.view(REMAINDER_IN_TRANSIT)


def read(
    optimizer: Optimizer,
    model: nn.Module,
    folder: str | PathLike[str],
    key: str,
    process_group: ProcessGroup | None,
) -> dict[str, Any]:
    """The folder's entry `key` as a `state_dict`, with state that is sharded like the model."""
    # That package takes a second to import.
    from torch.distributed.checkpoint.filesystem import FileSystemReader
    from torch.distributed.checkpoint.metadata import TensorStorageMetadata
    from torch.distributed.checkpoint.state_dict_loader import load

    with read_tree(model) as tree:
        parameters = {use.name: use.parameter for use in tree.uses}
    metadata = FileSystemReader(folder).read_metadata()
    paths = {
        name: path
        for name, whole in (metadata.planner_data or {}).items()
        if (path := _path_below(key, whole)) and name in metadata.state_dict_metadata
    }
    if not paths:
        found = {
            n.partition(".param_groups.")[0]
            for n in metadata.state_dict_metadata
            if ".param_groups." in n
        }
        raise ValueError(
            f"{folder} has no optimizer under key={key!r}; pass one of {sorted(found)}"
        )

    listed = {path[1] for path in paths.values() if path[0] == "param_groups"}
    held = {id(parameters[name]) for name in listed & parameters.keys()}
    if all(id(p) in held for group in optimizer.param_groups for p in group["params"]):
        # It is flattened, and what the model lacks belongs to other stages of a pipeline.
        paths = {name: path for name, path in paths.items() if path[1] in parameters}
    values: dict[str, Any] = dict.fromkeys(paths)
    for name, (section, member, *_) in paths.items():
        stored = metadata.state_dict_metadata[name]
        if isinstance(stored, TensorStorageMetadata):
            like = parameters.get(member) if section == "state" else None
            values[name] = _empty(name, stored.size, stored.properties.dtype, like)
    load(values, checkpoint_id=folder, process_group=process_group, no_dist=not is_running())

    nested: dict[Any, Any] = {"state": {}, "param_groups": {}}
    for name, (*parents, last) in paths.items():
        holder = nested
        for parent in parents:
            holder = holder.setdefault(parent, {})
        holder[last] = values[name]
    groups = _list_groups(nested["param_groups"], optimizer, parameters)
    numbers: dict[str, int] = defaultdict(lambda: len(numbers))
    for group in groups:
        group["params"] = [numbers[name] for name in group["params"]]
    return {"state": {numbers[n]: s for n, s in nested["state"].items()}, "param_groups": groups}


def _empty(name: str, shape: torch.Size, dtype: torch.dtype, like: Tensor | None) -> Tensor:
    """Room for this rank's part of an entry, or for all of it if it cannot be cut like `like`."""
    is_in_blocks = name.endswith((_core.CODES, _core.SCALES))
    if like is not None and (not is_in_blocks or is_cut_between_blocks(like)):
        if name.endswith(_core.SCALES) and like.ndim > 1:
            if (scales := empty_scales(like)).shape == shape:
                return scales
        elif like.shape == shape:
            return torch.empty_like(like, dtype=dtype)
    return torch.empty(shape, dtype=dtype)


def _path_below(key: str, path: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """("state", a parameter's name, entry) or ("param_groups", its name or an index, entry)."""
    for depth in range(len(path)):
        if ".".join(map(str, path[:depth])) == key:
            section, _, flattened = str(path[depth]).partition(".")
            if section in ("state", "param_groups"):
                return (
                    section,
                    *(flattened.rsplit(".", 1) if flattened else ()),
                    *path[depth + 1 :],
                )
    return None


def _list_groups(
    saved: dict[Any, Group], optimizer: Optimizer, parameters: dict[str, nn.Parameter]
) -> list[Group]:
    """The flattened layout repeats each group under the name of every member."""
    if all(isinstance(key, int) for key in saved):
        return [saved[index] for index in sorted(saved)]
    if merged := _as_live_groups(saved, optimizer, parameters):
        return merged
    places = {id(p): at for at, group in enumerate(optimizer.param_groups) for p in group["params"]}
    groups: dict[object, Group] = {}
    for name, group in saved.items():
        identity = next(iter(group.get("param_names", ())), places.get(id(parameters.get(name))))
        members = groups.setdefault(identity, group | {"params": []})["params"]
        if not (members and parameters.get(members[-1]) is parameters.get(name)):  # A tied name.
            members.append(name)
    return list(groups.values())


def _as_live_groups(
    saved: dict[str, Group], optimizer: Optimizer, parameters: dict[str, nn.Parameter]
) -> list[Group] | None:
    """None unless the saved parameters are the live ones, and can be grouped as those are."""
    names = {id(parameters.get(name)): name for name in reversed(saved)}
    if names.keys() != {id(p) for group in optimizer.param_groups for p in group["params"]}:
        return None
    groups = []
    for live in optimizer.param_groups:
        members = [names[id(p)] for p in live["params"]]
        group = merge(live, [saved[name] for name in members])
        if group is None or group.get("routing_version") != live.get("routing_version"):
            return None
        groups.append(group | {"params": members})
    return groups
