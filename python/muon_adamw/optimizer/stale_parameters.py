"""Notices parameters of a routed model that get gradients, but that nothing trains."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .. import compat
from .._dtensors import local
from .._groups import Group
from .._messages import first_few
from ..routing import RoutingError
from ..routing.models import Models
from ..routing.overrides import Overrides, find_excluded
from ..routing.tree import read_tree

_STEPS_BETWEEN_SEARCHES = 64
_STEPS_WATCHED = 16  # Time for an update rule of the user's own to show itself.
_ELEMENTS_COMPARED = 1024


class StaleOptimizerError(RoutingError, RuntimeError):
    """The model has changed since routing, and some of its parameters are not being trained."""


class _Unheld:
    """A parameter of the model that no optimizer is known to hold."""

    def __init__(self, name: str, parameter: Tensor) -> None:
        self.name, self.parameter = name, parameter
        self._gradient: weakref.ref[Tensor] | None = None
        self._version = 0
        self.is_searched_for = False
        self.restart()

    def restart(self) -> None:
        self._gradients = self._steps = 0
        self._start: Tensor | None = None

    def keeps_getting_gradients(self) -> bool:
        """Call it once for each step. A gradient that was merely left behind does not count."""
        is_trainable = self.parameter.requires_grad
        if (gradient := self.parameter.grad) is not None:
            version = compat.version_counter(gradient)
            is_new = self._gradient is None or self._gradient() is not gradient
            # Clipping writes to the old gradient of a frozen parameter too.
            self._gradients += is_new or (is_trainable and version != self._version)
            self._gradient, self._version = weakref.ref(gradient), version
        if self._gradients and self._start is None:
            self._start = self._sample()
        self._steps += self._gradients > 0
        if self._steps > _STEPS_WATCHED and self._gradients < 3 and not is_trainable:
            self.restart()  # It is unfrozen only now and then, for a measurement.
        return self._gradients > 1 and self._steps > _STEPS_WATCHED

    def has_moved(self) -> bool:
        if self._start is None or self._start.is_meta:
            return False
        return not torch.equal(self._start.cpu(), self._sample().to("cpu", self._start.dtype))

    def _sample(self) -> Tensor:
        elements = local(self.parameter).detach().flatten()
        return elements[:: len(elements) // _ELEMENTS_COMPARED | 1].clone()


class ModelWatch:
    """It keeps no module alive. A pickle of it, or a copy without the model, watches nothing."""

    def __init__(self, modules: Iterable[tuple[str, nn.Module]] = ()) -> None:
        self._modules = [(name, weakref.ref(module)) for name, module in modules]
        self._accounted_for: set[int] = set()
        self._other_optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._unheld: list[_Unheld] = []
        self._steps_to_search = 0

    @classmethod
    def of(cls, model: nn.Module, groups: list[Group]) -> ModelWatch:
        # The children outlive a container or a wrapper that was made just for the call.
        watch = cls([("", model), *model.named_children()])
        # Libraries such as DeepSpeed train these through copies that they put into the groups.
        watch._accounted_for = _identities(groups)
        return watch

    def __reduce__(self) -> tuple[Any, ...]:
        return ModelWatch, ()

    def __deepcopy__(self, memo: dict[int, Any]) -> ModelWatch:
        copies = ((name, memo.get(id(module()))) for name, module in self._modules)
        return ModelWatch((name, copy) for name, copy in copies if isinstance(copy, nn.Module))

    def check(self, groups: list[Group], overrides: Overrides | None, is_idle: bool) -> None:
        """Call it once for each step, which `is_idle` if none of `groups` has a gradient."""
        self._steps_to_search -= 1
        if is_idle or self._steps_to_search < 0:
            self._search(groups)
        suspects = [
            each
            for each in self._unheld
            if each.keeps_getting_gradients()
            or (is_idle and each.parameter.requires_grad and each.parameter.grad is not None)
        ]
        if suspects and (untrained := self._untrained(suspects, groups, overrides)):
            raise StaleOptimizerError(self._explain(untrained, groups))

    def _model(self) -> nn.Module:
        living = {name: module for name, ref in self._modules if (module := ref()) is not None}
        return living[""] if "" in living else Models(living)

    def _search(self, groups: list[Group]) -> None:
        self._steps_to_search = _STEPS_BETWEEN_SEARCHES
        named = {id(p): (name, p) for name, p in self._model().named_parameters()}
        self._accounted_for &= named.keys()  # Python gives the identity of a dead object to others.
        held = self._held(groups) | self._accounted_for
        known = {id(each.parameter): each for each in self._unheld}
        self._unheld = [
            known.get(key) or _Unheld(name, p)
            for key, (name, p) in named.items()
            if key not in held and (p.requires_grad or p.grad is not None)
        ]

    def _held(self, groups: list[Group]) -> set[int]:
        others = (vars(other).get("param_groups", ()) for other in self._other_optimizers)
        return _identities(groups).union(*map(_identities, others))

    def _untrained(
        self, suspects: list[_Unheld], groups: list[Group], overrides: Overrides | None
    ) -> list[_Unheld]:
        moved = {each for each in suspects if each.has_moved()}
        if any(not (each in moved and each.is_searched_for) for each in suspects):
            with read_tree(self._model()) as tree:
                self._accounted_for |= find_excluded(tree, overrides)
            compat.collect_garbage()  # An optimizer that this one replaced may linger in a cycle.
            self._other_optimizers.update(compat.live_instances(lambda c: Optimizer in c.__mro__))
            self._search(groups)
        for each in moved:  # The user's own rule may train it, or a clamp have changed it once.
            each.is_searched_for = True
            each.restart()
        unheld = set(self._unheld) - moved
        return [each for each in suspects if each in unheld]

    def _explain(self, untrained: list[_Unheld], groups: list[Group]) -> str:
        names = first_few((repr(each.name) for each in untrained), len(untrained), ", ")
        in_model = set(map(id, self._model().parameters()))
        routed = _identities(group for group in groups if "tied_names" in group)
        cause = (
            "unfrozen or added since routing, as adapters are by get_peft_model"
            if routed <= in_model
            else "put in place of others since routing, as by load_state_dict(assign=True), "
            "to_empty(), fully_shard or a new layer"
        )
        return (
            f"parameters of the model get gradients, but no optimizer holds them, and no step was "
            f"taken: {names}. They were {cause}. Call optimizer.reroute(model) after that change "
            "and before loading the optimizer's checkpoint, or build the optimizer after it. To "
            "leave them untrained, freeze them or pass overrides={their_name: 'exclude'}"
        )


def _identities(groups: Iterable[Group]) -> set[int]:
    return {id(parameter) for group in groups for parameter in group.get("params", ())}
