"""`QKClip`: watches a model's attention layers and rescales the heads over a threshold."""

import math
import warnings
from typing import Any, SupportsFloat

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from .. import compat
from .._dtensors import local
from .._wrappers import unwrap_optimizer
from . import torch_attention, transformers_attention
from .discovery import Layouts, find_layers
from .recording import ATTRIBUTE
from .rescale import rescale

_WHY_NOTHING = (
    "Logits are recorded in training passes only: call model.train(). An attention module of "
    "your own must call record_logits in its forward."
)


class QKClip:
    """Holds each attention head's largest logit at or under `threshold`.

    This is QK-Clip, from [Kimi K2](https://arxiv.org/abs/2507.20534). A head whose largest scaled
    logit is S gets the factor γ = threshold / max(S, threshold). Its query and key weights are each
    multiplied by √γ. Where heads share their keys, the query weights take all of γ.

    Training passes record the largest logits, over all micro-batches. `apply()` then rescales the
    query and key weights of the heads over the threshold; `attach(optimizer)` does so every step.

    Args:
        model: A transformers model, one built on `nn.MultiheadAttention`, or one that `layouts`
            describes. It may be wrapped, compiled or sharded, before or after this call.
        threshold: The largest scaled logit allowed. `math.inf` only records.
        layouts: Maps an attention class to a function from such a module to its `QKLayout`, or to
            None to leave it unclipped.
        process_group: The ranks that hold this model: by default a DDP wrapper's, or else all.
    """

    _threshold: float

    def __init__(
        self,
        model: nn.Module,
        threshold: float = 100.0,
        *,
        layouts: Layouts | None = None,
        process_group: "dist.ProcessGroup | None" = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"QKClip takes the model, not a {type(model).__name__}")
        self.threshold = threshold
        self._model = model
        self._layers = find_layers(model, layouts or {})
        self._group = process_group
        for module in model.modules():
            if self._group is None and isinstance(module, DistributedDataParallel):
                self._group = module.process_group
        self._applied = {layer.name: layer.largest.cpu().clone() for layer in self._layers.values()}
        self._ever_recorded: set[str] = set()
        self._skipped_before_step = 0
        self._step_hooks: list[RemovableHandle] = []
        self._forward_hooks: list[RemovableHandle] = []
        for module, recording in self._layers.items():
            setattr(module, ATTRIBUTE, recording)
            if isinstance(module, nn.MultiheadAttention):
                hook = torch_attention.before_forward
                self._forward_hooks.append(module.register_forward_pre_hook(hook, with_kwargs=True))
        transformers_attention.patch(self, self._layers)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        for recording in self._layers.values():
            recording.is_watched = True
        transformers_attention.patch(self, self._layers)  # This may be a new process.

    @property
    def threshold(self) -> float:
        return self._threshold

    @threshold.setter
    def threshold(self, value: float) -> None:
        if not isinstance(value, SupportsFloat):
            raise TypeError(f"threshold must be a number, such as 100.0, not {value!r}")
        if not value > 0:
            raise ValueError(f"threshold must be positive, such as 100.0, not {value!r}")
        self._threshold = float(value)

    @property
    def max_logits(self) -> dict[str, Tensor]:
        """Each layer's largest logit per head, before clipping, on the CPU; -inf if it never ran.

        After `apply()` these are the maxima that it acted on, over all ranks. Once new passes have
        run, they are this rank's maxima so far. Reading them never communicates.
        """
        running = {layer.name: layer.largest.cpu().clone() for layer in self._layers.values()}
        return running if any(map(_recorded, running.values())) else dict(self._applied)

    def apply(self, optimizer: Optimizer | None = None) -> int:
        """Rescale the heads over the threshold, start a new recording, and return their number.

        Every rank must call it. Given the `optimizer`, it rescales its float32 master weights too.
        """
        if not self._layers:
            raise RuntimeError("this QKClip was removed; build a new one")
        self._applied = self._collect()
        self._check_recorded()
        to_clip = [
            layer
            for layer in self._layers.values()
            if self._applied[layer.name].max() > self.threshold and layer.layout.trainable()
        ]
        if to_clip:
            _reshard(self._model)
        clipped = 0
        for layer in to_clip:
            largest = self._applied[layer.name].double()
            gamma = torch.where(largest > self.threshold, self.threshold / largest, 1.0)
            rescale(layer.layout, gamma, optimizer)
            clipped += int((gamma < 1).sum())
        return clipped

    def attach(self, optimizer: Optimizer) -> "QKClip":
        """Call `apply` after each step of `optimizer` that was not skipped, and return self.

        This replaces any optimizer attached before.
        """
        optimizer = unwrap_optimizer(optimizer)
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"attach takes an optimizer, not a {type(optimizer).__name__}")
        for hook in self._step_hooks:
            hook.remove()
        self._step_hooks = [
            optimizer.register_step_pre_hook(self._before_step),
            optimizer.register_step_post_hook(self._after_step),
        ]
        return self

    def remove(self) -> None:
        """Stop recording, and undo every hook and patch."""
        for hook in self._step_hooks + self._forward_hooks:
            hook.remove()
        for module in self._layers:
            delattr(module, ATTRIBUTE)
        self._layers = {}
        transformers_attention.unpatch(self)

    def _before_step(self, optimizer: Optimizer, *_: object) -> None:
        self._skipped_before_step = getattr(optimizer, "skipped_steps", 0)

    @compat.never_compiled
    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        # GradScaler calls a fused optimizer even after an overflow, and tells it by found_inf.
        skipped = getattr(optimizer, "skipped_steps", 0) > self._skipped_before_step
        if skipped or getattr(optimizer, "found_inf", False):
            self._clear()
        else:
            self.apply(optimizer)

    def _collect(self) -> dict[str, Tensor]:
        """Take every layer's maxima over all ranks, with one collective and one transfer."""
        layers = list(self._layers.values())
        # A layer that has not run on this rank may not have followed the model to its device.
        tensors = [layer.largest for layer in layers] + layers[0].layout.parameters()
        devices = [tensor.device for tensor in tensors]
        device = next((device for device in devices if device.type != "cpu"), devices[0])
        largest = torch.cat([layer.largest.to(device) for layer in layers])
        self._clear()
        if dist.is_available() and dist.is_initialized():
            dist.all_reduce(largest, dist.ReduceOp.MAX, self._group)
        parts = largest.cpu().split([layer.layout.heads for layer in layers])
        return {layer.name: part for layer, part in zip(layers, parts, strict=True)}

    def _clear(self) -> None:
        for layer in self._layers.values():
            layer.largest.fill_(-math.inf)

    def _check_recorded(self) -> None:
        """A layer that learns without ever showing its logits would go unclipped in silence."""
        self._ever_recorded.update(name for name, row in self._applied.items() if _recorded(row))
        unseen = [layer for layer in self._layers.values() if layer.name not in self._ever_recorded]
        gradients = {layer.name: layer.layout.parameters()[0].grad for layer in unseen}
        for name, gradient in gradients.items():
            if gradient is not None and local(gradient).any() and local(gradient).isfinite().all():
                raise RuntimeError(f"{name!r} trains, but QKClip saw no logits. {_WHY_NOTHING}")
        if not self._ever_recorded and all(gradient is None for gradient in gradients.values()):
            warnings.warn(f"QKClip has seen no logits to clip. {_WHY_NOTHING}", stacklevel=3)


def _recorded(largest: Tensor) -> bool:
    return bool(largest.isfinite().any())


def _reshard(model: nn.Module) -> None:
    """FSDP2 may still show gathered copies of the weights, and drops what is written to those."""
    if dist.is_available() and dist.is_initialized():
        from torch.distributed.fsdp import FSDPModule

        for module in model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()
