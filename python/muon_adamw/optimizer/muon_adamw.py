"""The hybrid optimizer."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable, Iterable
from copy import copy
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from .. import _core, _groups, adoption, compat
from .._groups import GEOMETRY_OPTIONS
from ..distributed import driver
from ..distributed.context import DistributedContext, is_running
from ..routing import Routing, audit
from ..routing.models import ModelsLike, as_module
from ..routing.overrides import Overrides
from ..step import Pipeline, nonfinite
from ..step.capture import DeviceCounters
from ..step.ranks import Ranks
from . import checkpoint, distributed_checkpoint, flattened_groups, traced_step
from .from_model import Request
from .lr_ratio import LearningRateRatio
from .report import Report, describe_group
from .reroute import reroute
from .schedulers import follow_groups, schedulers_of
from .stale_parameters import ModelWatch
from .tensor_lr import TensorLearningRates

if TYPE_CHECKING:
    from os import PathLike

    from torch.distributed import ProcessGroup
    from typing_extensions import Self, Unpack

    from .keywords import GroupOptions

logger = logging.getLogger("muon_adamw")

_DEFAULT_LR: float = dict(_core.Options.defaults())["lr"]
_COPIED = ("on_nonfinite", "track_updates", "keep_execution_options", "_is_built", "_just_loaded")
_PARTS = ("_pipeline", "_request", "_distributed", "_tensor_rates", "_lr_ratio", "_model_watch")


def _explain_idle_start(groups: list[_groups.Group], idle_steps: int) -> None:
    """A first step without gradients often means that the model has other parameters by now."""
    problem = "MuonAdamW has trained nothing, because none of its parameters has a gradient"
    if any(p.is_meta for group in groups for p in group["params"]):
        raise RuntimeError(
            f"{problem}, and some are on the meta device. to_empty() and load_state_dict("
            "assign=True) replace a model's parameters: build the optimizer after them"
        )
    if idle_steps == (1 if is_running() else 10):
        advice = "fully_shard, parallelize_module and deepcopy give a model other parameters"
        warnings.warn(
            f"{problem}. {advice}: build the optimizer after them", RuntimeWarning, stacklevel=2
        )


class MuonAdamW(torch.optim.Optimizer):
    """Muon for hidden matrices and AdamW for everything else, as one optimizer.

    Most users want `MuonAdamW.from_model(model, lr=...)`, which builds the groups.

    For a Muon weight W with gradient G and momentum M, a step with the default options is:

        M ← momentum·M + G
        U ← G + momentum·M
        O ← NewtonSchulz(U), for each independent matrix of U
        W ← W·(1 − lr·weight_decay) − lr·0.2·√max(rows, columns)·O

    [Muon](https://kellerjordan.github.io/posts/muon/) is by Jordan et al., and that scale by
    [Liu et al.](https://arxiv.org/abs/2502.16982) The other side is the
    [AdamW](https://arxiv.org/abs/1711.05101) of Loshchilov and Hutter, as in `torch.optim.AdamW`.

    `lr` and the options from `weight_decay` on are defaults, and any group may have its own.

    Args:
        params: Parameter groups. Each says `"algorithm": "muon"` or `"adamw"`.
        lr: The learning rate of both sides. Default: 3e-4.
        on_nonfinite: After a NaN or infinite gradient, "skip" the step, "raise", or "ignore" it.
        track_updates: Measure ‖ΔW‖/‖W‖ at every step, for `report()`.
        keep_execution_options: Keep this optimizer's `ns_backend`, `ns_compile` and `ns_batch*`
            when a checkpoint has others.
        process_group: Replicas, as under DDP, that share the Muon work. "auto" finds those of
            Trainer, Accelerate and Lightning. DTensor parameters need none.

    Keyword Args:
        weight_decay: Decoupled weight decay. Default: 0.1.
        maximize: Climb instead of descending. Default: False.
        state_dtype: What momentum and Adam's moments are stored in: `torch.bfloat16`, `torch.int8`,
            or `"auto"` to shrink only those of half-precision parameters. Default: None, which is
            float32 or wider.
        master_weights: How a half-precision parameter keeps small updates: True for a float32 copy,
            `"remainder"` for the 16 bits that bfloat16 lacks, `"stochastic"` for stochastic
            rounding, or `"auto"`. Default: False, which refuses such parameters.
        capturable: Never wait for the device, so that a CUDA graph can replay the step.
            Default: False.
        momentum: Muon's momentum, or None for `betas[0]`. Default: 0.95.
        nesterov: If False, U is M. Default: True.
        lr_scale: The factor on O. `"original"` is √max(1, rows/columns), `"spectral"` is
            √(rows/columns), `"none"` is 1, and `"graft_adamw"` is that of `AutoMuonAdamW`.
            Default: "match_rms_adamw", as above.
        normuon_beta2: Turns on [NorMuon](https://arxiv.org/abs/2510.05491) (Li et al.), which
            divides each row of O by the root of its running mean square, and restores O's norm.
            0.95 is usual. Default: None.
        cautious_decay: Decay only the entries where O and W agree in sign, as in
            [Chen et al.](https://arxiv.org/abs/2510.12402) Default: False.
        ns_method: `"halley"` and `"zolotarev"` replace Newton-Schulz with one rational step. See
            `zeropower_via_newton_schulz`. Default: "quintic".
        ns_steps: The number of Newton-Schulz steps. Default: 5.
        ns_coefficients: One (a, b, c), one for each step, or a table's name, such as
            `"polar_express"` ([Amsel et al.](https://arxiv.org/abs/2505.16932)).
            Default: "jordan", which is (3.4445, −4.7750, 2.0315).
        ns_eps: Added to the norm that U is divided by. Default: 1e-7.
        ns_dtype: The least precision accepted in orthogonalising. Default: torch.bfloat16.
        ns_backend: `"native"` for the Rust kernels, `"torch"` for PyTorch's operations, or
            `"plain"` for the definition. Default: "auto", which is native on a CPU, else torch.
        ns_compile: Compile PyTorch's operations on a GPU. Default: False.
        ns_batched: If False, work on one parameter at a time. Default: True.
        ns_batch_size: The most parameters in a batch. Default: None.
        ns_batch_max_bytes: The most scratch memory. Default: None, which is 1 GiB.
        muon_shape: Views a parameter as (..., rows, columns): independent matrices. Default: None.
        muon_split_sizes: Cuts each matrix into independent blocks of rows. Default: None.
        muon_interleaved: The split sizes repeat down the rows. Default: False.
        muon_transposed: The weight is stored as (..., inputs, outputs). Default: False.
        betas: AdamW's decay rates for its two moments. Default: (0.9, 0.95).
        eps: Added to AdamW's denominator. Default: 1e-8.
        amsgrad: Use the largest second moment so far on the AdamW side. Default: False.
    """

    _idle_steps = 0

    def __init__(
        self,
        params: Iterable[dict[str, Any]],
        lr: float | Tensor = _DEFAULT_LR,
        *,
        on_nonfinite: Literal["skip", "raise", "ignore"] = "skip",
        track_updates: bool = False,
        keep_execution_options: bool = False,
        process_group: ProcessGroup | Literal["auto"] | None = "auto",
        **options: Unpack[GroupOptions],
    ) -> None:
        if on_nonfinite not in nonfinite.POLICIES:
            raise ValueError(
                f"on_nonfinite={on_nonfinite!r} is invalid: use 'skip', 'raise' or 'ignore'"
            )
        if isinstance(params, torch.nn.Module | Tensor | dict):
            raise TypeError(
                f"params is a {type(params).__name__}; pass a list of groups, or use "
                "MuonAdamW.from_model(model)"
            )
        self.on_nonfinite = on_nonfinite
        self.track_updates = track_updates
        self.keep_execution_options = keep_execution_options
        self._distributed = DistributedContext(process_group)
        self._pipeline, self._just_loaded = Pipeline(), False
        self._request, self._model_watch = Request(), ModelWatch()
        self._tensor_rates, self._lr_ratio = TensorLearningRates(), LearningRateRatio(self._request)
        # PyTorch would add the groups one by one, and each would be checked against all others.
        self._is_built = False
        super().__init__([{}], _groups.build_defaults({"lr": lr, **options}))
        self._is_built = True
        MuonAdamW._add_groups(self, list(params))
        self._require_parameters()
        traced_step.instances.add(self)

    def _require_parameters(self) -> None:
        if not any(group["params"] for group in self.param_groups):
            raise ValueError("every group is empty; pass at least one parameter")

    @classmethod
    def from_model(
        cls,
        model: ModelsLike,
        lr: float | Tensor = _DEFAULT_LR,
        *,
        overrides: Overrides | None = None,
        per_head: bool = False,
        example_inputs: object = None,
        adamw_lr: float | Tensor | None = None,
        adamw_weight_decay: float | None = None,
        **options: Any,
    ) -> Self:
        """Routes the model's trainable parameters, builds the optimizer and audits it.

        `model`, `overrides`, `per_head` and `example_inputs` are those of `route`. `adamw_lr` and
        `adamw_weight_decay` give the AdamW side its own learning rate and weight decay. Other
        options are the constructor's. Half-precision parameters get `master_weights`, and a DDP
        wrapper's ranks share the work unless `process_group=None`.
        """
        if geometry := [name for name in GEOMETRY_OPTIONS if name in options]:
            raise TypeError(
                f"from_model works out {geometry[0]} for each parameter; to set it for some, pass "
                f"overrides={{'their.name': {{{geometry[0]!r}: ...}}}}"
            )
        module = as_module(model)
        request = Request(copy(overrides), per_head, adamw_lr, adamw_weight_decay, lr)
        optimizer = cls(request.build_groups(module, options, example_inputs), lr=lr, **options)
        if "process_group" not in options:
            optimizer._distributed = DistributedContext.of_model(module)
        optimizer._request, optimizer._lr_ratio = request, LearningRateRatio(request)
        optimizer._model_watch = ModelWatch.of(module, optimizer.param_groups)
        if notes := audit(module, optimizer):
            has_muon = any(group["algorithm"] == "muon" for group in optimizer.param_groups)
            logger.log(logging.INFO if has_muon else logging.WARNING, "; ".join(notes))
        return optimizer

    def __getstate__(self) -> dict[str, Any]:
        self._pipeline.device_counters.collect()
        return super().__getstate__() | {name: getattr(self, name) for name in _COPIED + _PARTS}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._traced_groups = vars(self)["param_groups"]
        traced_step.instances.add(self)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """The groups. Whoever reads them sees what was last written to a tensor learning rate."""
        self._tensor_rates.synchronize()
        try:
            return vars(self)["param_groups"]  # type: ignore[no-any-return]
        except KeyError:  # Lightning's wrapper is a subclass, and forwards what it lacks.
            raise AttributeError("param_groups") from None

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        # Under its first name, the Dynamo of PyTorch 2.10 would read it through the property.
        vars(self)["param_groups"] = self._traced_groups = groups

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds a group, or refuses it and changes nothing."""
        if self._is_built:
            self._add_groups([param_group])

    def _add_groups(self, given: list[Any]) -> None:
        groups = self.param_groups
        built = [
            _groups.build_group(at, g, self.defaults) for at, g in enumerate(given, len(groups))
        ]
        _groups.check_distinct(groups + built)
        groups += built
        self._tensor_rates.separate(groups)

    def reroute(
        self,
        model: ModelsLike,
        *,
        overrides: Overrides | None = None,
        example_inputs: object = None,
    ) -> Routing:
        """Routes again after freezing, unfreezing or tying, with the same or new `overrides`.

        Unchanged parameters keep their state, and new groups join the running schedule. What an
        earlier example showed still holds, unless new `example_inputs` are given.
        """
        self._pipeline.device_counters.collect()
        module, request = as_module(model), copy(self._request)
        request.overrides = request.overrides if overrides is None else copy(overrides)
        routing = reroute(self, module, request, self._tensor_rates, example_inputs)
        self._request, self._model_watch = request, ModelWatch.of(module, self.param_groups)
        self._note_new_groups()
        return routing

    def _note_new_groups(self) -> None:
        self._pipeline.norms, self._lr_ratio = {}, LearningRateRatio(self._request)
        if _groups.step_counter(self.param_groups, "steps_taken"):
            self._lr_ratio.accept(self.param_groups)

    @property
    def overrides(self) -> Overrides | None:
        """Those that `from_model` or `reroute` was last given."""
        return self._request.overrides

    @property
    def process_group(self) -> ProcessGroup | None:
        """The replicas that share the Muon work."""
        return self._distributed.process_group

    @property
    def skipped_steps(self) -> int:
        """How many steps were skipped because of a non-finite gradient."""
        self._pipeline.device_counters.report(self.param_groups, self.on_nonfinite)
        return _groups.step_counter(self.param_groups, "skipped_steps")

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates every parameter that has a gradient, or none. Returns the closure's value."""
        loss = None
        if closure is not None:
            try:
                with torch.enable_grad():
                    loss = closure()
            except Exception as error:
                driver.report_failed_closure(self._distributed, self.param_groups, error)
                raise
        elif torch.compiler.is_compiling() and traced_step.trace(self, self._traced_groups):
            return None
        self._take_step(closure is not None)
        return loss

    @compat.never_compiled
    def _take_step(self, had_closure: bool) -> None:
        groups, policy = self.param_groups, self.on_nonfinite
        measure = self.track_updates or self._just_loaded

        def step(ranks: Ranks) -> bool:
            return self._pipeline.step(
                groups, self.state, ranks, self._before_step, self._label, policy, measure
            )

        if driver.run_step(self._distributed, groups, policy, had_closure, step):
            self._just_loaded = False

    def _label(self, index: int, position: int) -> str:
        return _groups.parameter_label(index, self.param_groups[index], position)

    def _before_step(self, groups: list[_groups.Group]) -> None:
        """Refuses a step that would not do what the user set up."""
        self._tensor_rates.separate(groups)
        self._tensor_rates.synchronize_on_device(groups)
        self._lr_ratio.check(groups)
        is_idle = all(p.grad is None for group in groups for p in group["params"])
        self._model_watch.check(groups, self.overrides, is_idle)
        if is_idle:
            self._pipeline.device_counters.collect()
        if is_idle and not _groups.step_counter(groups, "steps_taken"):
            self._idle_steps += 1
            _explain_idle_start(groups, self._idle_steps)
        if self._just_loaded:
            checkpoint.copy_borrowed_state(self.state)

    def report(self) -> Report:
        """Each group's settings, size, counts and last relative update. It prints as a table."""
        backends, skipped_steps = self._pipeline.backends, self.skipped_steps
        groups = (
            record
            for index, group in enumerate(self.param_groups)
            for record in describe_group(index, group, self.state, self._pipeline.norms, backends)
        )
        return Report(tuple(groups), skipped_steps, backends.native.cpu.instruction_set)

    def adopt_state(
        self, *others: torch.optim.Optimizer, reset_muon: bool = False
    ) -> adoption.Adoption:
        """Takes over the state of live optimizers that hold the same parameters.

        Options are not taken over, but compared. On an error nothing changes. `reset_muon=True`
        lets Muon parameters that were trained by Adam start from zero momentum.
        """
        return adoption.adopt_state(self, others, reset_muon)

    def state_dict(self) -> dict[str, Any]:
        """Both sides' state, and each group's options and step counters."""
        self._pipeline.device_counters.collect()
        saved = super().state_dict()
        saved["param_groups"] = list(map(_groups.with_plain_values, saved["param_groups"]))
        if options := compat.distributed_checkpoint_options():
            distributed_checkpoint.adapt(self.param_groups, saved, options)
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads a checkpoint, or says all that does not fit and changes nothing.

        A checkpoint from older routing rules brings its own routing, so that the run goes on as it
        would have.
        """
        loads: list[checkpoint.Load] = []

        # These two run between the user's hooks. PyTorch itself is given nothing to load, because
        # it would round float32 state to the type of a half-precision parameter.
        def check(_: torch.optim.Optimizer, given: dict[str, Any]) -> dict[str, Any]:
            others = [other.state for other in traced_step.instances if other is not self]
            keep = self.keep_execution_options
            given = flattened_groups.with_live_members(self.param_groups, given)
            loads.append(checkpoint.prepare(self.param_groups, given, self._request, keep, others))
            groups = [{"params": list(map(id, group["params"]))} for group in self.param_groups]
            return {"state": {}, "param_groups": groups}

        old = self.param_groups
        with (
            self.register_load_state_dict_pre_hook(check),
            self.register_load_state_dict_post_hook(
                lambda _: self._finish_load(old, loads[0]), prepend=True
            ),
        ):
            super().load_state_dict(state_dict)
        if logger.isEnabledFor(logging.INFO):
            logger.info("Loaded a checkpoint:\n%s", self.report())

    def _finish_load(self, groups: list[_groups.Group], load: checkpoint.Load) -> None:
        self.param_groups, rates = groups, [group["lr"] for group in groups]
        if load.regrouping:
            origins = load.regrouping.origins
            rates = [rates[at] for at, _ in origins]
            follow_groups(schedulers_of(groups), len(groups), origins, load.groups)
            self._request.specs = load.regrouping.specs
            logger.warning("%s", load.regrouping.explanation)
        self._tensor_rates.carry_over(rates, load.groups)
        groups[:] = load.groups
        self.state.update(load.state)
        self._just_loaded, self._pipeline.is_incomplete = True, False
        self._pipeline.device_counters = DeviceCounters()
        self._note_new_groups()

    def load_distributed_checkpoint(
        self,
        model: torch.nn.Module,
        folder: str | PathLike[str],
        key: str = "optimizer",
        process_group: ProcessGroup | None = None,
    ) -> None:
        """Loads what `torch.distributed.checkpoint` saved of this optimizer under `key`.

        Unlike that library's own functions, it opens a folder from any earlier release, also if
        the model was routed differently then. Every rank must call it.
        """
        self.load_state_dict(distributed_checkpoint.read(self, model, folder, key, process_group))
