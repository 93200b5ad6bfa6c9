"""Plain tensors that say they are on a CUDA device, and live in the host's memory."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

import torch
from torch import Tensor

HOST = torch.device("cpu")
_DLPACK_CUDA = 2

_capsule_address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _DLTensorHead(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("kind", ctypes.c_int32), ("index", ctypes.c_int32))


def as_device_tensor(tensor: Tensor, device: torch.device) -> Tensor:
    """The same memory, sent through DLPack with another device in its header."""
    storage = tensor.untyped_storage()
    if not storage.nbytes():  # PyTorch would ask the driver about a null pointer.
        storage = torch.UntypedStorage(16)
    capsule = torch.to_dlpack(torch.empty(0, dtype=tensor.dtype, device=HOST).set_(storage))
    head = _DLTensorHead.from_address(_capsule_address(capsule, b"dltensor"))
    head.kind, head.index = _DLPACK_CUDA, device.index or 0
    flat = torch._C._from_dlpack(capsule)
    return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def as_host_tensor(tensor: Tensor) -> Tensor:
    """The same memory, for a CPU kernel. It lasts only as long as `tensor` does."""
    if not tensor.is_cuda:
        return tensor
    storage = tensor.untyped_storage()
    borrowed = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), HOST, storage.nbytes()
    )
    twin = torch.empty(0, dtype=tensor.dtype, device=HOST)
    return twin.set_(borrowed, tensor.storage_offset(), tensor.shape, tensor.stride())


@contextmanager
def without_driver() -> Iterator[None]:
    """Keeps PyTorch from calling the CUDA driver behind the dispatcher's back."""
    copy_on_host = Tensor.__deepcopy__

    def deep_copy(tensor: Tensor, memo: dict[int, object]) -> Tensor:
        if not tensor.is_cuda:
            return copy_on_host(tensor, memo)
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)

    torch._C._ensureCUDADeviceGuardSet()
    lifted = torch._C._only_lift_cpu_tensors()
    torch._C._set_only_lift_cpu_tensors(True)  # torch.tensor(..., device=) then makes a copy.
    try:
        with (
            torch.autograd.set_multithreading_enabled(False),
            mock.patch.object(torch.cuda, "_lazy_init", return_value=None),
            mock.patch.object(torch.cuda, "get_device_capability", return_value=(9, 0)),
            mock.patch.object(Tensor, "__deepcopy__", deep_copy),
        ):
            yield
    finally:
        torch._C._set_only_lift_cpu_tensors(lifted)
