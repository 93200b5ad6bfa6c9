"""Small facts about tensors and their types."""

from collections import defaultdict

import torch
from torch import Tensor

from . import _core, compat

FLOATS = {
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "float32": torch.float32,
    "float64": torch.float64,
}
NAMES = {dtype: name for name, dtype in FLOATS.items()}
DTYPES = FLOATS | {name: getattr(torch, name) for name in ("int8", "uint8", "int16", "int32")}


def widened(dtype: torch.dtype) -> torch.dtype:
    """The type that a parameter of this type is stepped in."""
    return dtype if dtype.itemsize > 2 else torch.float32


def owns_memory(kind: type[Tensor]) -> bool:
    """Whether such a tensor's storage holds its values. A wrapper's, like DTensor's, does not."""
    return kind.__torch_dispatch__ is Tensor.__torch_dispatch__


def on_host(tensor: Tensor) -> bool:
    """Whether native code can work on this tensor in place."""
    return tensor.is_cpu and owns_memory(type(tensor))


def find_shared_memory(tensors: list[Tensor]) -> tuple[int, int] | None:
    """The positions of two tensors that share memory, if there are any."""
    by_space: dict[object, list[int]] = defaultdict(list)
    for at, tensor in enumerate(tensors):
        if owns_memory(type(tensor)) and not tensor.is_meta and tensor.data_ptr():
            by_space[_address_space(tensor)].append(at)
    for positions in by_space.values():
        members = map(tensors.__getitem__, positions)
        regions = [(t.data_ptr(), t.element_size(), t.shape, t.stride()) for t in members]
        if pair := _core.find_overlap(list(regions)):
            return positions[pair[0]], positions[pair[1]]
    return None


def _address_space(tensor: Tensor) -> object:
    """Equal for tensors whose `data_ptr()` can be compared."""
    device = tensor.device
    if device.type in ("cpu", "cuda"):
        return device
    # On Apple GPUs it is no address, but an offset from the handle of the storage's buffer.
    return device, tensor.untyped_storage().data_ptr()


def storage_fault(tensor: Tensor) -> str | None:
    """Why this is no dense floating-point tensor, if it is not."""
    if tensor.layout is not torch.strided or tensor.is_nested:
        return f"is not dense ({'nested' if tensor.is_nested else tensor.layout}); make it dense"
    if tensor.dtype not in NAMES and tensor.dtype not in (torch.complex64, torch.complex128):
        return f"has dtype {tensor.dtype}; use float32, float64, bfloat16 or float16"
    return None


def squared_norm(tensors: list[Tensor]) -> Tensor:
    """Σ‖t‖², on the tensors' device."""
    if on_host(tensors[0]):  # Its norm kernel sums in one long chain, which loses digits.
        flat = [tensor.reshape(-1) for tensor in tensors]
        return torch.stack([vector.vdot(vector).real for vector in flat]).sum()
    return torch.stack(compat.foreach_norm(tensors)).square().sum()
