"""The back ends. They see tensors and options, and know nothing of routing or of ranks."""

from torch import Tensor

from .. import _core
from .._bucket import Bucket
from .._tensors import on_host
from .native import NativeBackend
from .protocol import Backend
from .pytorch import PlainBackend, TorchBackend


class Backends:
    """One of each. The native one keeps its scratch memory from step to step."""

    def __init__(self) -> None:
        self.native, self.torch, self.plain = NativeBackend(), TorchBackend(), PlainBackend()

    def choose(self, options: _core.Options, tensor: Tensor) -> Backend:
        asked = options.ns_backend
        if asked in ("auto", "native") and on_host(tensor):
            return self.native
        if asked == "native" and options.algorithm == "muon":
            raise ValueError(
                f"the native back end has no kernels for a {type(tensor).__name__} on "
                f"{tensor.device}; use 'auto' or 'torch'"
            )
        return self.plain if asked == "plain" else self.torch

    def sort(self, buckets: list[Bucket]) -> dict[Backend, list[Bucket]]:
        chosen: dict[Backend, list[Bucket]] = {}
        for bucket in buckets:
            try:
                backend = self.choose(bucket.options, bucket.params[0])
            except ValueError as error:
                raise ValueError(f"{bucket.label(0)}: {error}") from None
            chosen.setdefault(backend, []).append(bucket)
        return chosen
