"""Every private name of PyTorch and Python that we use, and every look at the heap or the stack."""

import gc
import sys
import traceback
from collections.abc import Callable
from typing import Any

from torch import Tensor


def version_counter(tensor: Tensor) -> int:
    """Grows with every in-place write. Inference tensors have none."""
    return 0 if tensor.is_inference() else tensor._version


def live_instances(is_wanted: Callable[[type], bool]) -> list[Any]:
    """Every live object of the wanted classes. It takes time in proportion to the heap."""
    objects = gc.get_objects()
    classes = set(filter(is_wanted, set(map(type, objects))))
    return [found for found in objects if type(found) in classes]


def _callers_in(package: str) -> list[dict[str, Any]]:
    """The local variables of each function of this package that is on the call stack."""
    if package not in sys.modules:
        return []
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return [f.f_locals for f in frames if str(f.f_globals.get("__name__")).startswith(package)]


def distributed_checkpoint_options() -> Any:
    """The `StateDictOptions` of a calling `torch.distributed.checkpoint`, which has no hook."""
    callers = _callers_in("torch.distributed.checkpoint.state_dict")
    return next((caller["info"] for caller in callers if "info" in caller), None)


def calling_zero_optimizer() -> Any:
    """The `ZeroRedundancyOptimizer` that is building or stepping its part, or None."""
    callers = _callers_in("torch.distributed.optim.zero_redundancy_optimizer")
    return next((caller["self"] for caller in callers if "self" in caller), None)
