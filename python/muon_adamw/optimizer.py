"""The hybrid optimizer."""

from __future__ import annotations

import logging
import threading
import warnings
from collections.abc import Callable, Iterable
from copy import copy
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from . import _checkpoint, _core, _groups, _nonfinite, adoption
from ._interrupts import deferred_interrupt
from ._step import Step
from ._work import Movement, State, gather
from .distributed.checkpoints import is_called_by_distributed_checkpoint
from .distributed.cluster import Cluster, is_running
from .distributed.step import SharedStep
from .report import Report, describe_group
from .routing import Routing, building, rerouting
from .routing.overrides import Overrides

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from typing_extensions import Self, Unpack

    from ._keywords import GroupOptions

logger = logging.getLogger("muon_adamw")

_DEFAULT_LR: float = dict(_core.Options.defaults())["lr"]
_COPIED = (
    "on_nonfinite",
    "track_updates",
    "keep_execution_options",
    "_measure_next",
    "_request",
    "_cluster",
)


def _explain_idle_start(groups: list[_groups.Group]) -> None:
    """A first step without gradients often means that the model has other parameters by now."""
    problem = "MuonAdamW has trained nothing, because none of its parameters has a gradient"
    if any(p.is_meta for group in groups for p in group["params"]):
        raise RuntimeError(
            f"{problem}, and some are on the meta device. to_empty() and load_state_dict("
            "assign=True) replace a model's parameters: build the optimizer after them"
        )
    if is_running():
        advice = "fully_shard and parallelize_module replace a model's parameters"
        warnings.warn(
            f"{problem}. {advice}: build the optimizer after them", RuntimeWarning, stacklevel=2
        )


class MuonAdamW(torch.optim.Optimizer):
    """Muon for hidden matrices and AdamW for everything else, as one optimizer.

    Most users want `MuonAdamW.from_model(model, lr=...)`, which builds the groups.

    Args:
        params: Parameter groups. Each says `"algorithm": "muon"` or `"adamw"`.
        lr: The learning rate of both sides.
        on_nonfinite: After a NaN or infinite gradient, "skip" the step, "raise", or "ignore" it.
        track_updates: Measure ‖ΔW‖/‖W‖ at every step, for `report()`.
        keep_execution_options: Keep this optimizer's `ns_backend`, `ns_compile` and `ns_batch*`
            when a checkpoint has others.
        process_group: Replicas, as under DDP, that share the Muon work. DTensor parameters need
            none. See docs/distributed.md.
        **options: Defaults for the groups. See docs/options.md.
    """

    def __init__(
        self,
        params: Iterable[dict[str, Any]],
        lr: float | Tensor = _DEFAULT_LR,
        *,
        on_nonfinite: Literal["skip", "raise", "ignore"] = "skip",
        track_updates: bool = False,
        keep_execution_options: bool = False,
        process_group: ProcessGroup | None = None,
        **options: Unpack[GroupOptions],
    ) -> None:
        if on_nonfinite not in _nonfinite.POLICIES:
            raise ValueError(
                f"on_nonfinite={on_nonfinite!r} is invalid: use 'skip', 'raise' or 'ignore'"
            )
        if isinstance(params, torch.nn.Module):
            raise TypeError("params is a model; use MuonAdamW.from_model(model)")
        self.on_nonfinite = on_nonfinite
        self.track_updates = track_updates
        self.keep_execution_options = keep_execution_options
        self._cluster = Cluster(process_group)
        self._measure_next = False
        self._request: building.Request | None = None
        super().__init__(params, _groups.build_defaults({"lr": lr, **options}))
        if not any(group["params"] for group in self.param_groups):
            raise ValueError("every group is empty; pass at least one parameter")
        _groups.check_distinct(self.param_groups)
        self._start()

    @classmethod
    def from_model(
        cls,
        model: torch.nn.Module,
        *,
        overrides: Overrides | None = None,
        per_head: bool = False,
        adamw_lr: float | Tensor | None = None,
        **options: Any,
    ) -> Self:
        """Routes the model's trainable parameters, builds the optimizer and audits it.

        `overrides` and `per_head` are those of `route`. `adamw_lr` gives the AdamW side its own
        base rate. Other options are the constructor's. Half-precision parameters get
        `master_weights`, and a DDP wrapper's ranks share the work unless `process_group=None`.
        """
        request = building.Request(copy(overrides), per_head, adamw_lr)
        return building.from_model(cls, model, request, options)

    def _start(self) -> None:
        """Sets up what belongs to this object alone, and is neither copied nor saved."""
        self._cpu = _core.Cpu()
        self._stepping = threading.Lock()
        self._movements: dict[int, list[Movement]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {name: getattr(self, name) for name in _COPIED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "_cpu"):  # Loading a checkpoint comes through here too.
            self._start()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds a group, or refuses it and changes nothing."""
        group = _groups.build_group(len(self.param_groups), param_group, self.defaults)
        if hasattr(self, "_cpu"):  # The constructor checks all of its groups at once.
            _groups.check_distinct([*self.param_groups, group])
        self.param_groups.append(group)

    def reroute(self, model: torch.nn.Module, *, overrides: Overrides | None = None) -> Routing:
        """Routes again after freezing, unfreezing or tying, with the same or new `overrides`.

        Unchanged parameters keep their state, and new groups join the running schedule.
        """
        routing = rerouting.reroute(self, model, copy(overrides))
        self._movements = {}
        return routing

    @property
    def process_group(self) -> ProcessGroup | None:
        """The replicas that share the Muon work."""
        return self._cluster.process_group

    @property
    def skipped_steps(self) -> int:
        """How many steps were skipped because of a non-finite gradient."""
        return _nonfinite.total(self.param_groups, "skipped_steps")

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates every parameter that has a gradient, or none. Returns the closure's value."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step_exclusively()
        return loss

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _step_exclusively(self) -> None:
        if not self._stepping.acquire(blocking=False):
            raise RuntimeError("this optimizer is already in a step; step it from one thread")
        try:
            with torch.no_grad():
                self._take_step()
        finally:
            self._stepping.release()

    def _take_step(self) -> None:
        groups, measure = self.param_groups, self.track_updates or self._measure_next
        step: Step | SharedStep
        if self._cluster.takes_part(groups):
            step = SharedStep(self._cluster, groups, self.state, self.on_nonfinite, measure)
            culprits, measure = step.culprits, step.measure
        else:
            step = Step(list(gather(groups, self.state)))
            culprits = _nonfinite.find_culprits(
                _nonfinite.find_peaks(step.works, self.on_nonfinite)
            )
        self._movements = {}
        if culprits:
            _nonfinite.skip_step(groups, culprits, self.on_nonfinite)
            return
        if not step.works:
            if not _nonfinite.total(groups, "steps_taken"):
                _explain_idle_start(groups)
            return
        with deferred_interrupt():
            self._movements = step.run(self._cpu, measure)
            self._measure_next = False
            for work in step.works:
                work.commit_state(self.state)
            active = {work.index for work in step.works}
            for index, group in enumerate(self.param_groups):
                group["steps_taken"] += index in active
                group["skips_in_a_row"] = 0

    def report(self) -> Report:
        """Each group's settings, size, counts and last relative update. It prints as a table."""
        groups = (
            describe_group(index, group, self._movements.get(index))
            for index, group in enumerate(self.param_groups)
        )
        return Report(tuple(groups), self.skipped_steps, self._cpu.instruction_set)

    def adopt_state(
        self, *others: torch.optim.Optimizer, reset_muon: bool = False
    ) -> adoption.Adoption:
        """Takes over the state of live optimizers that hold the same parameters.

        Options are not taken over, but compared. On an error nothing changes. `reset_muon=True`
        lets Muon parameters that were trained by Adam start from zero momentum.
        """
        return adoption.adopt_state(self, others, reset_muon)

    def state_dict(self) -> dict[str, Any]:
        """Both sides' state, and each group's options and counts."""
        checkpoint = super().state_dict()
        for group in checkpoint["param_groups"]:
            group.update({key: _checkpoint.without_numpy(value) for key, value in group.items()})
        if is_called_by_distributed_checkpoint():
            _checkpoint.adapt_to_distributed_checkpoint(self.param_groups, checkpoint)
        return checkpoint

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads a checkpoint, or says all that does not fit and changes nothing."""
        state: dict[Tensor, State] = {}

        # These two run between the user's hooks. PyTorch loads only the groups, because it would
        # round float32 state to the type of a half-precision parameter.
        def check(_: torch.optim.Optimizer, checkpoint: dict[str, Any]) -> dict[str, Any]:
            keep = self.keep_execution_options
            groups, copied = _checkpoint.prepare_load(self.param_groups, checkpoint, keep)
            state.update(copied)
            return {"state": {}, "param_groups": groups}

        with (
            self.register_load_state_dict_pre_hook(check),
            self.register_load_state_dict_post_hook(
                lambda _: self.state.update(state), prepend=True
            ),
        ):
            super().load_state_dict(state_dict)
        self._movements, self._measure_next = {}, True
        if logger.isEnabledFor(logging.INFO):
            logger.info("Loaded a checkpoint:\n%s", self.report())
