"""What lies behind `MuonAdamW.from_model` and `reroute`."""

from __future__ import annotations

import logging
import warnings
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

from torch import Tensor, nn

from .._groups import Group
from .._tensors import widened
from ..distributed.cluster import Cluster
from .auditing import audit
from .overrides import GEOMETRY_OPTIONS, Overrides
from .result import Routing, route

if TYPE_CHECKING:
    from ..optimizer import MuonAdamW

Optimizer = TypeVar("Optimizer", bound="MuonAdamW")

MEMBER_KEYS = ("params", "param_names", "tied_names")

logger = logging.getLogger("muon_adamw")


@dataclass
class Request:
    """What was asked of routing, kept so that `reroute` can ask it again."""

    overrides: Overrides | None = None
    per_head: bool = False
    adamw_lr: float | Tensor | None = None
    lr: float | None = None
    """The default rate before any schedule. None if the optimizer was not built `from_model`."""
    specs: list[Group | None] = field(default_factory=list)
    """For each group, the options that routing gave it, or None if it came from the user."""

    def route(self, model: nn.Module) -> Routing:
        routing = route(model, overrides=self.overrides, per_head=self.per_head)
        if routing.advice:
            warnings.warn(routing.advice, stacklevel=4)
        for group in routing.param_groups:
            if group["algorithm"] == "adamw" and self.adamw_lr is not None:
                group.setdefault("lr", self.adamw_lr)
        return routing


def spec_of(group: Group) -> Group:
    return {key: value for key, value in group.items() if key not in MEMBER_KEYS}


def needs_masters(group: Group) -> bool:
    return any(parameter.dtype != widened(parameter.dtype) for parameter in group["params"])


def from_model(
    cls: type[Optimizer], model: nn.Module, request: Request, options: dict[str, Any]
) -> Optimizer:
    if geometry := [name for name in GEOMETRY_OPTIONS if name in options]:
        raise TypeError(
            f"from_model works out {geometry[0]} for each parameter; to set it for some, pass "
            f"overrides={{'their.name': {{{geometry[0]!r}: ...}}}}"
        )
    routing = request.route(model)
    request.specs = [spec_of(group) for group in routing.param_groups]
    for group in routing.param_groups:
        if "master_weights" not in options and needs_masters(group):
            group.setdefault("master_weights", True)
    optimizer = cls(routing.param_groups, **options)
    if "process_group" not in options:
        optimizer._cluster = Cluster.of_model(model)
    request.lr = float(optimizer.defaults["lr"])
    optimizer._request = request
    if notes := audit(model, optimizer):
        logger.log(logging.INFO if routing.numel["muon"] else logging.WARNING, "; ".join(notes))
    return optimizer
