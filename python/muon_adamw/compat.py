"""Every private name of PyTorch and Python that we use, and every look at the heap or the stack."""

import _signal  # type: ignore[import-not-found]
import ctypes
import gc
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import repeat
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

from . import _core

foreach_add_ = torch._foreach_add_
foreach_mul = torch._foreach_mul
foreach_norm = torch._foreach_norm
foreach_sub_ = torch._foreach_sub_
fused_adamw_ = torch._fused_adamw_
fused_sgd_ = torch._fused_sgd_

# Like `torch.compiler.disable`, but it imports Dynamo at the first call and not at once.
never_compiled = torch._compile._disable_dynamo

# A module's own tables. The public iterators skip repeats, are slower, and cannot be written to.
own_parameters: Callable[[nn.Module], dict[str, nn.Parameter | None]] = attrgetter("_parameters")
own_buffers: Callable[[nn.Module], dict[str, Tensor | None]] = attrgetter("_buffers")
submodules: Callable[[nn.Module], dict[str, nn.Module | None]] = attrgetter("_modules")
forward_pre_hooks = attrgetter("_forward_pre_hooks")

# Children through which torch.compile, activation checkpointing and FSDP1 hold the real module.
WRAPPED_CHILDREN = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
CONVOLUTION_CLASS, WEIGHT_NORM_CLASS = "_ConvNd", "_WeightNorm"

# The names of operators, as a dispatch mode sees them.
is_mutating = attrgetter("_schema.is_mutable")
PRODUCT_OPERATORS = {
    *("mm", "addmm", "bmm", "baddbmm", "addbmm", "linear", "matmul", "_addmm_activation"),
    *("_grouped_mm", "_scaled_mm", "_int_mm", "_trilinear", "convolution", "_convolution"),
    *("conv_tbc", "mkldnn_rnn_layer", "_cudnn_rnn", "miopen_rnn", "_lstm_mps"),
}
COPY_OPERATORS = {"cat", "stack", "clone", "_to_copy", "_unsafe_view"}
CHOICE_OPERATORS = {"_softmax", "_safe_softmax", "_log_softmax", "topk", "argmax", "sort"}
EMBEDDING_PREFIXES = ("embedding", "_embedding_bag")

collect_garbage = gc.collect

# That of `signal` converts every result to an enum, which would double the cost of a small step.
get_signal_handler = _signal.getsignal
_sigaction = None if sys.platform == "win32" else ctypes.CDLL(None).sigaction
_SignalAction = ctypes.c_uint64 * 64  # Room for any system's `struct sigaction`.


def set_signal_handler(number: int, handler: Callable[..., Any]) -> None:
    """Replaces a Python handler, and keeps what native code such as faulthandler put over it."""
    if _sigaction:
        _sigaction(number, None, action := _SignalAction())
    _signal.signal(number, handler)
    if _sigaction:
        _sigaction(number, action, None)


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(list(targets), list(sources))


def version_counter(tensor: Tensor) -> int:
    """Grows with every in-place write. Inference tensors have none."""
    return 0 if tensor.is_inference() else tensor._version


def local_shard(dtensor: Any) -> Tensor:
    part = dtensor._local_tensor  # to_local() would make a view, at five times the cost.
    return part.wait() if hasattr(part, "wait") else part  # type: ignore[no-any-return]


def local_shards(tensors: list[Any]) -> list[Tensor]:
    """`local_shard` of each DTensor in the list, in less time."""
    parts: list[Any] = list(map(getattr, tensors, repeat("_local_tensor"), tensors))
    if any(hasattr(kind, "wait") for kind in set(map(type, parts))):
        return [part.wait() if hasattr(part, "wait") else part for part in parts]
    return parts


def dtensor_specs(tensors: Iterable[object]) -> list[Any]:
    """Of each DTensor its mesh, placements, shape and type, and None for anything else."""
    return list(map(getattr, tensors, repeat("_spec"), repeat(None)))


def numbers_on(device: torch.device, numbers: Sequence[float]) -> Tensor:
    """In float64. They go as a kernel's arguments, because a copy would make the host wait."""
    if device.type == "cpu":
        return torch.tensor(numbers, dtype=torch.float64, device=device)
    vector = torch.zeros(len(numbers), dtype=torch.float64, device=device)
    torch._foreach_add_(vector.unbind(), list(map(float, numbers)))
    return vector


def is_shard_placement(placement: Any) -> bool:
    """Whether it is a `Shard`, or the strided one that FSDP2 puts over tensor parallelism."""
    return type(placement).__name__ in ("Shard", "_StridedShard")


def is_flattened_by_fsdp1(parameter: Tensor) -> bool:
    return "_is_flat_param" in vars(parameter) or bool(vars(parameter).get("_fsdp_flattened"))


def uncompiled(module: nn.Module) -> nn.Module:
    return getattr(module, "_orig_mod", module)


def is_joining(wrapper: nn.parallel.DistributedDataParallel) -> bool:
    """Whether the model is inside its `join()` block."""
    return bool(wrapper._join_config.enable)


def communication_hooks(wrapper: nn.parallel.DistributedDataParallel) -> list[object]:
    return [hook for hook, _ in getattr(wrapper, "_comm_hooks", ())]


def count_collectives(group: Any, device: torch.device) -> int | None:
    """How many this rank has started in the group. None for a back end that does not count."""
    try:
        return int(group._get_backend(device)._get_sequence_number_for_group())
    except (AttributeError, RuntimeError):
        return None


@contextmanager
def collector_paused() -> Iterator[None]:
    """Among so many new objects, the collector would double the time to route a large model."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def live_instances(is_wanted: Callable[[type], bool]) -> list[Any]:
    """Every live object of the wanted classes. It takes time in proportion to the heap."""
    return _core.select_instances(gc.get_objects(), is_wanted)


def members_of(module: nn.Module) -> tuple[Iterable[Tensor | None], Iterable[nn.Module | None]]:
    """Its own parameters and its children. One that is not initialised yet has none."""
    return vars(module).get("_parameters", {}).values(), vars(module).get("_modules", {}).values()


def _callers_variable(module: str, name: str) -> Any:
    """A local variable of the nearest function of this module that is on the call stack."""
    if module not in sys.modules:
        return None
    frames = (f for f, _ in traceback.walk_stack(None) if f.f_globals.get("__name__") == module)
    return next((frame.f_locals[name] for frame in frames if name in frame.f_locals), None)


def is_called_from(modules: set[str]) -> bool:
    return any(
        frame.f_globals.get("__name__") in modules for frame, _ in traceback.walk_stack(None)
    )


def distributed_checkpoint_being_loaded() -> Any:
    """What a calling `set_state_dict` was given, of which it passes on only a part."""
    return _callers_variable("torch.distributed.checkpoint.state_dict", "state_dict")


def distributed_checkpoint_options() -> Any:
    """The `StateDictOptions` of a calling `torch.distributed.checkpoint`, which has no hook."""
    return _callers_variable("torch.distributed.checkpoint.state_dict", "info")


def calling_zero_optimizer() -> Any:
    """The `ZeroRedundancyOptimizer` that is building or stepping its part, or None."""
    return _callers_variable("torch.distributed.optim.zero_redundancy_optimizer", "self")


def calling_trainer() -> Any:
    """The `Trainer` of transformers that is on the call stack, or None."""
    return _callers_variable("transformers.trainer", "self")
