"""Finds the DDP wrappers that a trainer put around the model after the optimizer was built."""

from __future__ import annotations

import weakref

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from .. import compat
from .._dtensors import is_dtensor
from .._groups import Group

# Modules through which Accelerate, and so transformers' Trainer, and Lightning call `step`.
_TRAINERS = {
    "accelerate.optimizer",
    "lightning.fabric.strategies.strategy",
    "lightning.pytorch.strategies.strategy",
    "lightning_fabric.strategies.strategy",
    "pytorch_lightning.strategies.strategy",
}
_HOOK_PACKAGE = "torch.distributed.algorithms.ddp_comm_hooks"
# PyTorch's hooks that leave every rank with the same gradients.
_AVERAGING_HOOKS = {
    f"{_HOOK_PACKAGE}.default_hooks.allreduce_hook",
    f"{_HOOK_PACKAGE}.default_hooks.bf16_compress_hook",
    f"{_HOOK_PACKAGE}.default_hooks.fp16_compress_hook",
    f"{_HOOK_PACKAGE}.powerSGD_hook.batched_powerSGD_hook",
    f"{_HOOK_PACKAGE}.powerSGD_hook.powerSGD_hook",
}


class NotReplicasError(Exception):
    """The ranks that were found cannot be known to take the same steps. No user sees this."""


class Replicas:
    def __init__(self) -> None:
        self._wrappers: list[weakref.ref[DistributedDataParallel]] = []
        self._averaged: set[int] = set()

    def find(self, groups: list[Group], on_nonfinite: str) -> dist.ProcessGroup | None:
        """The ranks over which DDP has just averaged all gradients. None until a trainer steps."""
        if not self._wrappers and not compat.is_called_from(_TRAINERS):
            return None
        params = [p for group in groups for p in group["params"]]
        if any(map(is_dtensor, params)) or compat.calling_zero_optimizer():
            raise NotReplicasError("the optimizer is sharded")
        if on_nonfinite == "ignore" or any(group.get("capturable") for group in groups):
            raise NotReplicasError("this optimizer does not read its gradients to compare them")
        wrappers = self._live_wrappers()
        if not wrappers or len(wrappers) < len(self._wrappers):
            wrappers = self._search(set(map(id, params)))
        if not self._averaged.issuperset(id(p) for p in params if p.grad is not None):
            raise NotReplicasError("DDP does not average the gradient of every parameter")
        if len({wrapper.process_group for wrapper in wrappers}) != 1:
            raise NotReplicasError("the parameters are not under DDP with one process group")
        for wrapper in wrappers:
            _check_averaging(wrapper)
        return wrappers[0].process_group

    def _search(self, params: set[int]) -> list[DistributedDataParallel]:
        self._wrappers = _wrappers_of(params)
        if len(self._wrappers) > 1:  # One may be left from an earlier run, on some ranks only.
            compat.collect_garbage()
            self._wrappers = [each for each in self._wrappers if each() is not None]
        wrappers = self._live_wrappers()
        self._averaged = set[int]().union(*map(_averaged_by, wrappers))
        return wrappers

    def _live_wrappers(self) -> list[DistributedDataParallel]:
        return [wrapper for each in self._wrappers if (wrapper := each()) is not None]


def _wrappers_of(params: set[int]) -> list[weakref.ref[DistributedDataParallel]]:
    wrappers = compat.live_instances(lambda kind: issubclass(kind, DistributedDataParallel))
    built = (wrapper for wrapper in wrappers if "reducer" in vars(wrapper))
    return [weakref.ref(each) for each in built if not params.isdisjoint(_averaged_by(each))]


def _averaged_by(wrapper: DistributedDataParallel) -> set[int]:
    named = wrapper.module.named_parameters()
    return {id(p) for name, p in named if name not in wrapper.parameters_to_ignore}


def _check_averaging(wrapper: DistributedDataParallel) -> None:
    if compat.is_joining(wrapper):
        raise NotReplicasError("under join(), ranks that have run out of data no longer step")
    # DDP clears the second flag after any forward pass that will not be followed by an all-reduce.
    if not (wrapper.require_backward_grad_sync and wrapper.require_forward_param_sync):
        raise NotReplicasError("DDP's last forward pass did not prepare to average the gradients")
    for hook in compat.communication_hooks(wrapper):
        name = f"{getattr(hook, '__module__', '')}.{getattr(hook, '__qualname__', '')}"
        if name not in _AVERAGING_HOOKS:
            raise NotReplicasError(f"DDP has the communication hook {name}")
