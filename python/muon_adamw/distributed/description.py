"""All that has to be equal on the ranks, and how to say what is not."""

import hashlib
import json
from operator import attrgetter

from torch import Tensor

from .. import _core, compat
from .._dtensors import is_dtensor
from .._groups import ROUTES_KEY, Group, group_label, parameter_label, read_options
from .._messages import first_few
from ..step.nonfinite import Place

_OPTIONS = [name for name, _ in _core.Options.defaults()]
_KIND = attrgetter("shape", "dtype", "device")


class Description:
    """Of the latest step. The parameters are put into words again only when they change."""

    def __init__(self) -> None:
        self._settings: dict[str, object] = {}
        self._layout: object = None
        self._parameters: dict[Place, str] = {}
        self._parameters_digest = b""
        self._shared_groups: list[int] = []

    def update(self, groups: list[Group], settings: dict[str, object], are_replicas: bool) -> int:
        """Returns a digest that float64 holds exactly. Only replicas share their plain tensors."""
        layout = [_layout(group["params"]) for group in groups], are_replicas
        if layout != self._layout:
            self._parameters = {
                (index, at): _describe(p)
                for index, group in enumerate(groups)
                for at, p in enumerate(group["params"])
                if are_replicas or is_dtensor(p)
            }
            self._parameters_digest = hashlib.sha256(repr(self._parameters).encode()).digest()
            self._layout, self._shared_groups = layout, sorted({i for i, _ in self._parameters})
        self._settings = settings | {"the number of groups": len(groups)}
        for index in self._shared_groups:
            group = groups[index]
            options, label = read_options(index, group), group_label(index, group)
            self._settings |= {f"{label}, {n}": str(getattr(options, n)) for n in _OPTIONS}
            self._settings[f"{label}, the routing"] = json.dumps(group.get(ROUTES_KEY))
        digest = hashlib.sha256(self._parameters_digest + repr(self._settings).encode())
        return int.from_bytes(digest.digest()[:6], "big")

    def facts(self, groups: list[Group]) -> dict[str, object]:
        labelled = self._parameters.items()
        return self._settings | {parameter_label(i, groups[i], at): t for (i, at), t in labelled}


def _layout(params: list[Tensor]) -> object:
    """All that `_describe` depends on."""
    grads = [p.grad for p in params]
    specs = compat.dtensor_specs(params), compat.dtensor_specs(grads)
    return specs, list(map(_KIND, params)), list(map(type, grads))


def _describe(parameter: Tensor) -> str:
    text = f"{parameter.dtype} of shape {tuple(parameter.shape)} on {parameter.device.type}"
    if is_dtensor(parameter):
        text += f" as {parameter.placements} over {parameter.device_mesh.shape}"
    if (grad := parameter.grad) is None:
        return f"{text}, without a gradient"
    return f"{text}, with a gradient" + (f" as {grad.placements}" if is_dtensor(grad) else "")


def differences(ranks: list[tuple[int, dict[str, object]]]) -> str:
    first, ours = ranks[0]
    second, theirs = next(((r, f) for r, f in ranks if [*f.items()] != [*ours.items()]), ranks[0])
    lines = [
        f"{key}: {ours.get(key, 'absent')} on rank {first}, but {theirs.get(key, 'absent')} on "
        f"rank {second}"
        for key in ours | theirs
        if ours.get(key) != theirs.get(key)
    ] or [f"ranks {first} and {second} list their parameters in different orders"]
    return (
        "the ranks differ, and no step was taken:\n- "
        + first_few(lines, len(lines), "\n- ")
        + "\nBuild, load and schedule the optimizer alike on all ranks, and give a parameter a "
        "gradient on all or on none (zeros will do)"
    )
