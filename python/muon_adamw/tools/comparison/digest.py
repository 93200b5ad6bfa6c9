"""A hash of tensors, and of whatever else a batch may hold."""

import hashlib
import pickle
from collections.abc import Iterable
from types import FunctionType, SimpleNamespace
from typing import Any

import torch

from .batches import tensors_in


def digest(objects: Iterable[Any]) -> str:
    """Equal for equal contents, in any process."""
    sha = hashlib.sha256()
    for item in objects:
        pickler = _ContentPickler(SimpleNamespace(write=sha.update))
        try:
            pickler.dump(item)
        except (TypeError, pickle.PicklingError):  # It holds an open file, or the like.
            sha.update(digest(tensors_in(item)).encode())
    return sha.hexdigest()[:16]


class _ContentPickler(pickle.Pickler):
    """Stands in for what pickle would write with an address, in a random order, or not at all."""

    def persistent_id(self, item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            if item.is_nested:
                return digest(item.unbind())
            flat = item.detach().to_dense().cpu().flatten()
            packed = flat.clone(memory_format=torch.contiguous_format).view(torch.uint8)
            return f"{item.dtype}{item.shape}{hashlib.sha256(packed.numpy().data).hexdigest()}"
        if isinstance(item, set | frozenset):
            return digest(sorted(digest([member]) for member in item))
        if isinstance(item, type | FunctionType):
            return item.__qualname__.encode()
        # Pickle writes a reference for a string that is the same object as an earlier one.
        return item.encode(errors="surrogatepass") if type(item) is str else None
