"""Checks gradients and state against their parameters, before any kernel trusts them."""

from itertools import chain

import torch
from torch import Tensor

from .. import _core
from .._bucket import Bucket
from .._state import dtype_of
from .._tensors import find_shared_memory, owns_memory, storage_fault


def check_tensors(bucket: Bucket) -> None:
    if bucket.algorithm == "muon":
        if bucket.params is not bucket.originals:  # Shards, of parameters that were checked whole.
            return
        # Each shape must still fit the group's geometry.
        for at in {p.shape: at for at, p in enumerate(bucket.params)}.values():
            bucket.schema(at)
    for at in bucket.irregular if bucket.offsets is None else ():  # Shards were checked whole.
        _check_member(bucket, at)
    # PyTorch's kernels trust a tensor to fit its storage.
    if bucket.on_host and bucket.irregular and not bucket.state_dtype.is_complex:
        bucket.views(bucket.params, "weight")
        _ = bucket.grad_views
        for name in bucket.state_names:
            bucket.views(bucket.state(name), name)


def _check_member(bucket: Bucket, at: int) -> None:
    bucket.refuse_sparse_gradient(at)
    p, grad = bucket.params[at], bucket.grads[at]
    kinds = [(tensor.shape, tensor.device, tensor.is_complex()) for tensor in (p, grad)]
    if storage_fault(grad) or kinds[0] != kinds[1]:
        raise ValueError(
            f"{bucket.label(at)}: its gradient is {_describe(grad)}, but the parameter is "
            f"{_describe(p)}; compute the gradient anew"
        )
    for entry in bucket.schema(at):
        found, dtype, shape = bucket.states[at][entry.name], dtype_of(p, entry), entry.shape
        if not (
            isinstance(found, Tensor)
            and found.layout is torch.strided
            and (found.dtype, found.device, list(found.shape)) == (dtype, p.device, shape)
            and (found.is_contiguous() or not _core.may_overlap_itself(shape, found.stride()))
        ):
            raise ValueError(
                f"{bucket.label(at)}: its {entry.name} is {_describe(found)}, but must be a dense "
                f"{dtype} of shape {tuple(shape)} on {p.device}; after moving or casting a "
                "model, call optimizer.load_state_dict(optimizer.state_dict()), and after "
                "resizing a parameter, delete its entry of optimizer.state"
            )


def _describe(value: object) -> str:
    if not isinstance(value, Tensor):
        return f"a {type(value).__name__}"
    return f"{value.dtype} of shape {tuple(value.shape)} on {value.device}"


class SharedMemoryCheck:
    """Refuses weights and state that came to share memory. It looks closely only at new ones."""

    def __init__(self) -> None:
        self._last: list[int] = []
        self._known: set[int] = set()

    def __call__(self, with_state: list[Bucket], without_state: list[Bucket]) -> None:
        columns = [(b, b.params) for b in without_state + with_state]
        columns += [
            (b, b.state(name)) for b in with_state for name in b.state_names if name != "step"
        ]
        columns = [(b, tensors) for b, tensors in columns if owns_memory(type(b.params[0]))]
        tensors = list(chain.from_iterable(tensors for _, tensors in columns))
        if (addresses := list(filter(None, map(Tensor.data_ptr, tensors)))) == self._last:
            return
        distinct = set(addresses)
        is_known = len(distinct) == len(addresses) and distinct <= self._known
        if not is_known and (pair := find_shared_memory(tensors)):
            places = [(bucket, at) for bucket, each in columns for at in range(len(each))]
            for bucket, _ in (places[at] for at in pair):
                if bucket.on_host:  # A weight that has outgrown its storage overlaps by chance.
                    bucket.views(bucket.params, "weight")
            first, second = (places[at][0].label(places[at][1]) for at in pair)
            raise ValueError(
                f"a tensor of {first} shares memory with one of {second}; weights, gradients and "
                "state each need their own, so clone one of them"
            )
        self._last = addresses
        # Parameters take turns at being active, but those that keep moving must not fill memory.
        self._known = distinct | self._known if len(self._known) < 8 * len(distinct) else distinct
