"""Checks each operation as CUDA would, and runs the CPU's kernel on the same memory."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from . import tensor_cores
from .counts import PRODUCTS, Counts, is_one_kernel, map_tensors, tensor_lists, tensors_in
from .memory import HOST, as_device_tensor, as_host_tensor, without_driver

_COPIES = {"copy_", "_to_copy", "_foreach_copy_"}
_HOST_INDICES = {"index", "index_put_", "index_put"}  # PyTorch copies these to the device.
_WAITS = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "_linalg_check_errors"}
_NO_KERNEL = {"_unsafe_view", "lift_fresh", "set_"}
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class HostWaitError(AssertionError):
    """The host waited for the device where it must not."""


class Graph:
    """Kernels on fixed memory, with every host number as it was when they were captured."""

    def __init__(self) -> None:
        self.kernels: list[tuple[Callable[[], Any], Any]] = []

    def replay(self) -> None:
        with _disable_current_modes(), torch.no_grad():
            for run, outputs in self.kernels:
                for output, value in zip(tensors_in(outputs), tensors_in(run()), strict=True):
                    if output.data_ptr() != value.data_ptr():
                        as_host_tensor(output).copy_(as_host_tensor(value))


class SimulatedCuda(TorchDispatchMode):
    """In this block, tensors can be on `cuda:N`.

    Args:
        arithmetic: False works out shapes only, and every value read is zero. Memory is then
            never touched, so a model of any size fits.
        flushes_subnormals: Products take float16 subnormals for zero, as on AMD's MI200.
        nccl: The one device that this rank's collectives accept. They run on the group's own back
            end, such as gloo.
    """

    def __init__(
        self,
        *,
        arithmetic: bool = True,
        flushes_subnormals: bool = False,
        nccl: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        self.arithmetic, self.flushes_subnormals = arithmetic, flushes_subnormals
        self.nccl = None if nccl is None else torch.device(nccl)
        self._counts: list[Counts] = []
        self._graph: Graph | None = None
        self._patches: list[ExitStack] = []

    @staticmethod
    def is_available() -> bool:
        return torch.backends.cuda.is_built() and not torch.cuda.is_available()

    def __enter__(self) -> "SimulatedCuda":
        self._patches.append(ExitStack())
        self._patches[-1].enter_context(without_driver())
        is_capturing = mock.patch("torch.cuda.is_current_stream_capturing", self._is_capturing)
        self._patches[-1].enter_context(is_capturing)
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        self._patches.pop().close()

    def _is_capturing(self) -> bool:
        return self._graph is not None

    @contextmanager
    def counting(self) -> Iterator[Counts]:
        self._counts.append(Counts())
        try:
            yield self._counts[-1]
        finally:
            self._counts.pop()

    @contextmanager
    def capturing(self) -> Iterator[Graph]:
        """As `torch.cuda.graph`: kernels are recorded and not run, and a wait is an error."""
        self._graph = Graph()
        try:
            yield self._graph
        finally:
            self._graph = None

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunction():  # A default device would make it all far slower.
            return self._dispatch(op, types, args, kwargs or {})

    def _dispatch(self, op: OpOverload, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = op.overloadpacket.__name__
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
            return op(*args, **kwargs)  # DTensor or the compiler is working out shapes.
        if not set(types) <= {Tensor, torch.nn.Parameter}:
            return NotImplemented  # A subclass comes back here with its plain tensors.
        tensors = tensors_in((args, kwargs))
        devices = list(dict.fromkeys(tensor.device for tensor in tensors if tensor.is_cuda))
        asked = [each for each in (*args, kwargs.get("device")) if isinstance(each, torch.device)]
        target = (asked or devices or [HOST])[0]
        if self.nccl and "c10d" in op.namespace and {t.device for t in tensors} - {self.nccl}:
            raise RuntimeError(f"{op}: NCCL needs every tensor on {self.nccl}")
        if not (devices or target.type == "cuda"):
            return op(*args, **kwargs)
        if op.namespace == "aten" and op.has_kernel_for_dispatch_key(_COMPOSITE):
            TorchDispatchMode.__enter__(self)
            try:
                return op.decompose(*args, **kwargs)
            finally:
                TorchDispatchMode.__exit__(self, None, None, None)
        if op.is_view or name in _NO_KERNEL:
            return op(*args, **kwargs)
        if name == "record_stream":
            return None

        _check(op, args, tensors)
        uses_host = any(t.is_cpu for t in tensors) or target.type == "cpu"
        is_transfer = name in _COPIES | _HOST_INDICES and uses_host
        if name in _WAITS or is_transfer:
            if self._graph:
                raise HostWaitError(f"{op} waits for the device, which a capture does not allow")
            for counts in self._counts:
                counts.waits.append(str(op))

        settings = tensor_cores.Settings.now(self.flushes_subnormals) if name in PRODUCTS else None
        result = _run(op, (args, kwargs), target, settings, self.arithmetic and not self._graph)
        if self._graph:
            frozen = map_tensors(lambda t: t.clone() if t.is_cpu else t, (args, kwargs))
            self._graph.kernels.append((partial(_run, op, frozen, target, settings, True), result))
        if op.namespace == "aten" and not is_transfer:
            for counts in self._counts:
                counts.add(name, args, kwargs, result)
        return result


def _run(
    op: OpOverload,
    given: Arguments,
    target: torch.device,
    settings: tensor_cores.Settings | None,
    computes: bool,
) -> Any:
    name, originals = op.overloadpacket.__name__, {}
    if not computes and name == "_local_scalar_dense":
        return torch.zeros((), dtype=given[0][0].dtype, device=HOST).item()
    if not computes and op.namespace == "aten" and op._schema.is_mutable:
        return given[1].get("out", given[0][0]) if op._schema.returns else None

    def twin_of(tensor: Tensor) -> Tensor:
        twin = as_host_tensor(tensor) if computes or "c10d" in op.namespace else _blank(tensor)
        originals[id(twin)] = tensor
        return twin

    def placed(tensor: Tensor) -> Tensor:
        if id(tensor) in originals:
            return originals[id(tensor)]
        if tensor.is_meta:
            tensor = _blank(tensor, HOST)
            tensor = tensor.zero_() if target.type == "cpu" else tensor
        elif "empty" in name and tensor.is_floating_point():
            tensor.fill_(math.nan)  # Whoever relies on fresh memory will notice.
        return as_device_tensor(tensor, target) if target.type == "cuda" else tensor

    args, kwargs = map_tensors(twin_of, given)
    kwargs = {key: value for key, value in kwargs.items() if key != "pin_memory"}
    if "device" in kwargs:
        kwargs["device"] = HOST if computes else torch.device("meta")
    if computes and settings and args[0].dtype.itemsize <= 4:
        return placed(_product(settings, name, args, kwargs))
    return map_tensors(placed, op(*args, **kwargs))


def _product(
    settings: tensor_cores.Settings, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Tensor:
    if isinstance(args[-1], torch.dtype):
        args, kwargs = args[:-1], kwargs | {"out_dtype": args[-1]}
    *addend, left, right = args
    out = args[0] if name.endswith("_") else kwargs.pop("out", None)
    result = tensor_cores.product(settings, left, right, *addend, **kwargs)
    return result if out is None else out.copy_(result)


def _check(op: OpOverload, args: tuple[Any, ...], tensors: list[Tensor]) -> None:
    name = op.overloadpacket.__name__
    places = {tensor.device for tensor in tensors if tensor.is_cuda or tensor.ndim}
    if op._schema.is_mutable and tensors:  # A number on the host can be read, but not written.
        places.add(tensors[0].device)
    if len(places) > 1 and name not in _COPIES | _HOST_INDICES:
        raise RuntimeError(f"{op}: expected all tensors on one device, but found {places}")
    if name in PRODUCTS and len({tensor.dtype for tensor in tensors}) > 1:
        raise RuntimeError(f"{op}: expected all operands to have one dtype")
    if name.startswith("_fused") and not is_one_kernel(name, tensor_lists(name, args)):
        raise RuntimeError(f"{op}: the tensors must have the same dtype, device and dense layout")


def _blank(like: Tensor, device: torch.device | str = "meta") -> Tensor:
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device)
