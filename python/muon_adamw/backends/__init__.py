"""The back ends of the Muon side. They see tensors and options, and know nothing of routing."""

from torch import Tensor

from .. import _core
from .._tensors import on_host


def choose(options: _core.Options, tensor: Tensor) -> str:
    """The back end for this tensor: "native", "torch" or "plain"."""
    backend: str = options.ns_backend
    if backend == "auto":
        return "native" if on_host(tensor) else "torch"
    return backend


def check_available(options: _core.Options, tensor: Tensor) -> None:
    if options.ns_backend == "native" and not on_host(tensor):
        raise ValueError(
            f"the native back end has no kernels for a {type(tensor).__name__} on "
            f"{tensor.device}; use 'auto' or 'torch'"
        )
