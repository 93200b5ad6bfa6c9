"""`AutoMuonAdamW`, which takes the place of `torch.optim.AdamW`."""

import inspect
import logging
import warnings
import weakref
from collections import defaultdict
from collections.abc import Iterable
from copy import copy
from typing import Any

from torch import Tensor, nn

from .. import _core, _groups, compat
from .._conversion import restarted
from .._groups import AUTO, GEOMETRY_OPTIONS, ROUTES_KEY, Group, subgroups
from .._state import State, schema
from .._storage import moment_of
from ..distributed.context import DistributedContext
from ..routing import Routing
from ..routing.models import Models, ModelsLike, as_module
from ..routing.overrides import Override, Overrides
from ..routing.owners import find_owners
from ..routing.parameters import Uses, describe_parameters, route_parameters
from .muon_adamw import MuonAdamW
from .trainer_settings import settings_from_trainer

logger = logging.getLogger("muon_adamw")

_UNSUPPORTED = {
    "differentiable": "autograd cannot follow the step; use torch.optim.AdamW to differentiate it",
}


class AutoMuonAdamW(MuonAdamW):
    """`torch.optim.AdamW` with Muon on the hidden matrices, at the same settings.

    It takes AdamW's arguments, with its defaults, and keeps the groups as they are given. It finds
    the modules that the parameters belong to, and routes them as `route` does. Each matrix's update
    is scaled to about the descent that AdamW would make (`lr_scale="graft_adamw"`), so a learning
    rate that was tuned for AdamW carries over. This is the grafting of
    [Agarwal et al.](https://arxiv.org/abs/2002.11803) For a matrix whose averaged Nesterov momentum
    is Û, with O = NewtonSchulz(Û) and v the bias-corrected running mean of all its squared
    gradients, a step is:

        r ← max(√v, RMS(Û)) + eps
        s ← min(d·‖Û‖² / (r·⟨Û, O⟩), limit)
        W ← W·(1 − lr·weight_decay) − lr·s·O

    The damping d falls from 1 to ½ where Û is mostly noise, and the limit is a little above the
    running average of s. See docs/auto.md.

    Half-precision parameters get state of about AdamW's size or less, and lose no small update.
    See docs/memory.md.

    When transformers' `Trainer` builds it, `lr`, `betas` and `eps` default to Trainer's arguments.

    Args:
        params: Tensors, named tensors or groups. A group that names an `algorithm` keeps it.
        lr: The learning rate. Keep the one that you tuned for AdamW.
        betas: Adam's decay rates. The first is also Muon's momentum, unless `momentum` is given.
        eps: Added to the denominator of both sides.
        weight_decay: Decoupled weight decay, on both sides.
        amsgrad: Use the largest second moment so far on the AdamW side.
        maximize: Climb instead of descending.
        foreach: Accepted, like `fused`, and without effect.
        model: The module or modules to route within. Without it, the live ones are searched.
        overrides: As for `route`, but only to choose `"muon"`, `"adamw"` or a geometry.
        per_head: As for `route`.
        reset_muon: Also load checkpoints of `torch.optim.AdamW`. Muon's parameters then start from
            zero momentum.
        **options: Those of `MuonAdamW`.
    """

    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[dict[str, Any]] | Iterable[tuple[str, Tensor]],
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        model: ModelsLike | None = None,
        overrides: Overrides | None = None,
        per_head: bool = False,
        reset_muon: bool = False,
        **options: Any,
    ) -> None:
        is_module = isinstance(params, nn.Module) and not isinstance(params, nn.ParameterList)
        if is_module or isinstance(params, Tensor | dict):
            raise TypeError(
                f"params is a {type(params).__name__}; pass model.parameters() or groups"
            )
        if geometry := [name for name in GEOMETRY_OPTIONS if options.get(name)]:
            raise TypeError(f"{geometry[0]} differs by parameter; set it for some with overrides=")
        if isinstance(params, set | frozenset):
            _groups.read_params("params", params)  # It refuses a set, and says why.
        given: list[Any] = list(params)
        if not given:
            raise ValueError("the optimizer got an empty parameter list")
        options = _groups.AUTO_DEFAULTS | options
        options.update(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)
        for name, value in settings_from_trainer(type(self)).items():
            # A subclass may have chosen a value of its own.
            if options[name] == inspect.signature(AutoMuonAdamW).parameters[name].default:
                options[name] = value
        options["capturable"] = bool(capturable)
        super().__init__([], amsgrad=bool(amsgrad), maximize=bool(maximize), **options)
        self.defaults.update(foreach=foreach, differentiable=differentiable, fused=fused)
        self.reset_muon = reset_muon
        self._request.overrides, self._request.per_head = copy(overrides), per_head
        self._uses: dict[tuple[int, int], Uses] = {}
        """By group index and position, because Accelerate replaces the tensors for FSDP2."""
        self._own_routes: list[Any] = []
        self._models: weakref.WeakValueDictionary[str, nn.Module] = weakref.WeakValueDictionary()
        module = None if model is None else as_module(model)
        self._add_groups(given if isinstance(given[0], dict) else [{"params": given}], module)
        if module is not None and "process_group" not in options:
            self._distributed = DistributedContext.of_model(module)

    def _require_parameters(self) -> None:
        """Like AdamW it takes empty groups, which `ZeroRedundancyOptimizer` can give a rank."""

    def __getstate__(self) -> dict[str, Any]:
        own = ("reset_muon", "_uses", "_own_routes")
        return super().__getstate__() | {name: getattr(self, name) for name in own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        vars(self).setdefault("_models", weakref.WeakValueDictionary())  # A copy has other modules.

    def _owners(self, params: list[Tensor], model: nn.Module | None) -> list[nn.Module]:
        """The model that was last given as `model`, and a search for what that does not hold."""
        if model is not None:
            self._models.clear()
            self._models.update(
                model.named_children() if isinstance(model, Models) else {"": model}
            )
            return [model]
        if not (known := dict(self._models)):
            return find_owners(params)
        model = known[""] if "" in known else Models(known)
        held = set(map(id, model.parameters()))
        others = [parameter for parameter in params if id(parameter) not in held]
        return [model, *(find_owners(others) if others else ())]

    def _add_groups(self, given: list[Any], model: nn.Module | None = None) -> None:
        old = self.param_groups
        new = [self._unrouted(index, group) for index, group in enumerate(given, len(old))]
        with compat.collector_paused():
            uses = self._route(old + new, len(old), model)
            super()._add_groups(new)
        self._uses.update(uses)
        for index, group in enumerate(given, len(old) - len(given)):
            group.pop("lr_scale", None)
            group.update(old[index])
            old[index] = group  # The user's own dict, as in PyTorch.
        if compat.calling_zero_optimizer():
            self._own_routes = [group.get(ROUTES_KEY) for group in old]

    def _unrouted(self, index: int, given: Any) -> Group:
        if not isinstance(given, dict) or "params" not in given:
            raise TypeError(f"group {index} must be a dict with 'params'")
        label = _groups.group_label(index, given)
        group = {"algorithm": AUTO} | given | _groups.read_params(label, given["params"])
        for key, reason in _UNSUPPORTED.items():
            if group.get(key, self.defaults[key]):
                raise ValueError(f"{key}=True is not supported: {reason}")
        if group["algorithm"] == AUTO and any(map(group.get, GEOMETRY_OPTIONS)):
            raise ValueError(f"{label} sets a geometry, so it must also say algorithm='muon'")
        for position, parameter in enumerate(group["params"]):
            if not isinstance(parameter, Tensor) or nn.parameter.is_lazy(parameter):
                _groups.check_member(index, group, position, _core.Options({"algorithm": "adamw"}))
        return group

    def _route(
        self, groups: list[Group], start: int, model: nn.Module | None
    ) -> dict[tuple[int, int], Uses]:
        """Gives the groups from `start` on their routes. The others show what the model is."""
        places = [
            (i, at) for i in range(start, len(groups)) for at in range(len(groups[i]["params"]))
        ]
        undecided = [group for group in groups[start:] if group["algorithm"] == AUTO]
        if not undecided:
            return {}
        # Each rank of ZeroRedundancyOptimizer has a part of the model, and must see the whole.
        whole = zero.param_groups if (zero := compat.calling_zero_optimizer()) else groups
        params = list({id(p): p for group in whole for p in group["params"]}.values())
        owners = self._owners(params, model)
        # An added group can bring other owners, within which the parameters have other names.
        described, overrides = describe_parameters(params, owners, self.overrides, not start)
        pairs = zip(self.overrides or (), overrides, strict=True)
        if unmatched := [key for key, override in pairs if not override.ids]:
            warnings.warn(
                f"AutoMuonAdamW routed the added group without the overrides {unmatched}, which "
                "match nothing in the modules found now; earlier groups keep their routing. "
                "Overrides whose keys are modules or parameters do not depend on names",
                stacklevel=4,
            )
        routes = {}
        if params:
            named = [(f"parameter_{at}", p, described.get(id(p))) for at, p in enumerate(params)]
            routing = route_parameters(named, overrides, self._request.per_head)
            routes = _routes_of(routing.param_groups)
            sides = {
                routes[id(p)][0] if group.get("algorithm", AUTO) == AUTO else group["algorithm"]
                for group in whole
                for p in group["params"]
            }
            matrices = [id(p) for group in undecided for p in group["params"] if p.ndim > 1]
            if matrices and "muon" not in sides:
                _warn_of_adamw(routing, is_owned=not described.keys().isdisjoint(matrices))
            elif routing.advice and matrices and not start:
                warnings.warn(routing.advice, stacklevel=4)
            logger.info(
                "AutoMuonAdamW: %(muon)d elements on Muon, %(adamw)d on AdamW", routing.numel
            )
        for group in undecided:
            positions = defaultdict(list)
            for position, parameter in enumerate(group["params"]):
                positions[routes[id(parameter)]].append(position)
            group[ROUTES_KEY] = tuple((*route, tuple(each)) for route, each in positions.items())
        return {
            (index, at): uses
            for index, at in places
            if (uses := described.get(id(groups[index]["params"][at])))
        }

    @property
    def routing(self) -> Routing:
        """Where each parameter goes, and why. It prints as a table."""
        named, overrides = [], []
        for index, group in enumerate(self.param_groups):
            names = group.get("param_names") or ()
            for at, p in enumerate(group["params"]):
                name = names[at] if len(names) == len(group["params"]) else f"group_{index}.{at}"
                named.append((name, p, self._uses.get((index, at))))
            decays = bool(group["weight_decay"])
            overrides.append(Override(list(map(id, group["params"])), None, decays, {}, {}))
        by_rule = _routes_of(route_parameters(named, [], self._request.per_head).param_groups)
        for part in self._subgroups():
            route = _route_of(part)
            ids = [id(p) for p in part["params"] if by_rule[id(p)] != route]
            geometry = (
                dict(zip(GEOMETRY_OPTIONS, route[1:], strict=True)) if route[0] == "muon" else {}
            )
            overrides.append(Override(ids, route[0], None, geometry, {}))
        routing = route_parameters(named, overrides, self._request.per_head)
        routing.optimizer_state_bytes = _groups.state_bytes(self.param_groups)
        return routing

    def _subgroups(self) -> list[Group]:
        return [part for at, group in enumerate(self.param_groups) for part in subgroups(at, group)]

    def reroute(
        self,
        model: ModelsLike | None = None,
        *,
        overrides: Overrides | None = None,
        example_inputs: object = None,
    ) -> Routing:
        """Routes the groups' parameters again. State that no longer fits starts afresh."""
        if model is not None and self._request.lr is not None:  # `from_model` made the groups.
            return super().reroute(model, overrides=overrides, example_inputs=example_inputs)
        if example_inputs is not None:
            raise TypeError(
                "example_inputs is for the groups that from_model builds; use overrides="
            )
        self._take_appended_groups()
        before, groups = self.overrides, [dict(group) for group in self.param_groups]
        self._request.overrides = before if overrides is None else copy(overrides)
        try:
            self._uses = self._route(groups, 0, None if model is None else as_module(model))
        except BaseException:
            self._request.overrides = before
            raise
        for group, routed in zip(self.param_groups, groups, strict=True):
            group.update(routed)
        self._restart_unfit_state()
        self._own_routes = [g.get(ROUTES_KEY) for g in groups] if self._own_routes else []
        return self.routing

    def _take_appended_groups(self) -> None:
        """Wrappers such as SAM share the list of groups, and append to it by themselves."""
        groups = self.param_groups
        start = next((at for at, group in enumerate(groups) if "algorithm" not in group), None)
        if start is not None:
            appended, groups[start:] = groups[start:], []
            try:
                self._add_groups(appended)
            finally:
                groups[start:] = appended

    def _restart_unfit_state(self) -> None:
        positions = _groups.positions_in(self.param_groups)
        for index, group in enumerate(self.param_groups):
            for part in subgroups(index, group):
                options = _groups.read_options(index, part)
                for p in filter(self.state.get, part["params"]):
                    if not _fits(self.state[p], p, options):
                        fresh = restarted(self.state.pop(p), p, options, positions[id(p)])
                        self.state.update({p: fresh} if fresh else {})

    def _label(self, index: int, position: int) -> str:
        """A parameter that came without a name has the one that routing found."""
        label, uses = super()._label(index, position), self._uses.get((index, position))
        is_named = "param_names" in self.param_groups[index]
        return f"{label} ({uses[0][0]!r})" if uses and not is_named else label

    def _before_step(self, groups: list[Group]) -> None:
        # ZeroRedundancyOptimizer loads the groups of the rank that saved into every rank.
        for group, routes in zip(groups, self._own_routes, strict=False):
            group.update({ROUTES_KEY: routes} if routes else {})
        if self._own_routes and not self.reset_muon:
            self._refuse_state_of_the_other_side()
        self._take_appended_groups()
        super()._before_step(groups)

    def _refuse_state_of_the_other_side(self) -> None:
        """ZeroRedundancyOptimizer loads state without `load_state_dict`, and so without checks."""
        for part in self._subgroups():
            foreign = "exp_avg" if part["algorithm"] == "muon" else _core.MOMENTUM
            if any(moment_of(self.state.get(p, {}), foreign) is not None for p in part["params"]):
                raise ValueError(
                    f"a parameter on {part['algorithm']} has {foreign} from a checkpoint of AdamW, "
                    "or of other routing, and no step was taken. Pass the overrides that it was "
                    "saved with, or reset_muon=True to start such parameters afresh"
                )

    def load_state_dict(self, state_dict: dict[str, Any], *, reset_muon: bool = False) -> None:
        """Loads a checkpoint with its routing; with `reset_muon`, also one of AdamW."""
        saved = state_dict.get("param_groups") if isinstance(state_dict, dict) else None
        if saved and all("betas" in group and _core.FORMAT_KEY not in group for group in saved):
            if not (reset_muon or self.reset_muon):
                raise ValueError(
                    "this is a checkpoint of AdamW, whose moments cannot be read as Muon's "
                    "momentum, and nothing was changed. Pass reset_muon=True, here or to the "
                    "constructor, to load it and start Muon's parameters from zero momentum"
                )
            state_dict = self._from_adamw(saved, state_dict["state"])
        super().load_state_dict(state_dict)

    def _from_adamw(self, saved: list[Group], state: dict[Any, Any]) -> dict[str, Any]:
        sizes = [[len(group["params"]) for group in each] for each in (saved, self.param_groups)]
        if sizes[0] != sizes[1]:
            raise ValueError(
                f"AdamW's checkpoint has groups of {sizes[0]} parameters and this optimizer of "
                f"{sizes[1]}, and nothing was changed; give it the groups that AdamW had"
            )
        groups = [ours | theirs for ours, theirs in zip(self.param_groups, saved, strict=True)]
        parts = (part for index, group in enumerate(groups) for part in subgroups(index, group))
        on_muon = {key for part in parts if part["algorithm"] == "muon" for key in part["params"]}
        return {"param_groups": groups, "state": {k: state[k] for k in state.keys() - on_muon}}


def _fits(state: State, parameter: Tensor, options: _core.Options) -> bool:
    is_on_muon = moment_of(state, _core.MOMENTUM) is not None
    held = (entry for entry in schema(parameter, options) if entry.name in state)
    return is_on_muon == (options.algorithm == "muon") and all(
        list(state[entry.name].shape) == entry.shape for entry in held
    )


def _route_of(group: Group) -> tuple[Any, ...]:
    shape, sizes, transposed, interleaved = map(group.get, GEOMETRY_OPTIONS)
    sequences = (each and tuple(each) for each in (shape, sizes))
    return group["algorithm"], *sequences, bool(transposed), bool(interleaved)


def _routes_of(groups: list[Group]) -> dict[int, tuple[Any, ...]]:
    routes = {}
    for group in groups:
        routes.update(dict.fromkeys(map(id, group["params"]), _route_of(group)))
    return routes


def _warn_of_adamw(routing: Routing, is_owned: bool) -> None:
    """A model never falls back to AdamW in silence."""
    message = routing.advice or (
        "AutoMuonAdamW found no hidden matrix, so all parameters go to AdamW. If they are only a "
        "part of a model, pass it as model=. print(optimizer.routing) gives the reasons, and "
        "overrides= changes them"
    )
    if not is_owned:
        message = (
            "AutoMuonAdamW found no module that holds its matrices, so all of them go to AdamW; "
            "pass the model as model=, or give a group algorithm='muon'"
        )
    warnings.warn(message, stacklevel=5)
