"""Turns what a user asks of `from_model` into parameter groups."""

import warnings
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from .._groups import Group
from .._tensors import widened
from ..routing import Routing
from ..routing.dataflow import Findings
from ..routing.overrides import Overrides
from ..routing.result import route_and_observe

MEMBER_KEYS = ("params", "param_names", "tied_names")


@dataclass
class Request:
    """What was asked of routing, kept so that `reroute` can ask it again."""

    overrides: Overrides | None = None
    per_head: bool = False
    adamw_lr: float | Tensor | None = None
    adamw_weight_decay: float | None = None
    lr: float | Tensor | None = None
    """The default learning rate. None if the optimizer was not built by `from_model`."""
    specs: list[Group | None] = field(default_factory=list)
    """For each group, the options that routing gave it, or None if it came from the user."""
    overridden: dict[str, str] = field(default_factory=dict)
    """As in the latest `Routing`."""
    findings: Findings = field(default_factory=dict)
    """What the latest example showed. The example itself is not kept."""

    def route(self, model: nn.Module, example_inputs: object = None) -> Routing:
        routing, self.findings = route_and_observe(
            model, self.overrides, self.per_head, example_inputs, self.findings
        )
        if routing.advice:
            warnings.warn(routing.advice, stacklevel=4)
        self.overridden = routing.overridden
        adamw_options = {"lr": self.adamw_lr, "weight_decay": self.adamw_weight_decay}
        for group in routing.param_groups:
            for key, value in adamw_options.items():
                if group["algorithm"] == "adamw" and value is not None:
                    group.setdefault(key, value)
        return routing

    def build_groups(
        self, model: nn.Module, options: dict[str, Any], example_inputs: object
    ) -> list[Group]:
        groups = self.route(model, example_inputs).param_groups
        self.specs = [spec_of(group) for group in groups]
        for group in groups:
            if "master_weights" not in options and needs_masters(group):
                group.setdefault("master_weights", True)
        return groups

    def specs_of(self, groups: list[Group]) -> list[Group | None]:
        """`specs`, with None for each group that was added since."""
        return [*self.specs, *[None] * len(groups)][: len(groups)]

    def lr_asked(self, spec: Group | None) -> float | Tensor | None:
        return None if spec is None else spec.get("lr", self.lr)


def spec_of(group: Group) -> Group:
    return {key: value for key, value in group.items() if key not in (*MEMBER_KEYS, "name")}


def needs_masters(group: Group) -> bool:
    return any(parameter.dtype != widened(parameter.dtype) for parameter in group["params"])
