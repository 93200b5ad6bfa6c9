"""Reading a user's batches, whatever their structure."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor


def endless(batches: Iterable[Any]) -> Iterator[Any]:
    """Starts another epoch whenever one ends."""
    while True:
        empty = True
        for batch in batches:
            empty = False
            yield batch
        if empty:
            raise ValueError(
                'batches("train", seed) ran out; return an endless iterator, or something that '
                "can be iterated again, such as a list or a DataLoader"
            )


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping):
        yield from tensors_in(list(value.values()))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)
    elif dataclasses.is_dataclass(value):
        yield from tensors_in([getattr(value, field.name) for field in dataclasses.fields(value)])


def first_tensor(batch: Any) -> Tensor:
    first = next((tensor for tensor in tensors_in(batch) if tensor.ndim), None)
    if first is None:
        raise ValueError("cannot tell how many tokens a batch holds; pass count_tokens")
    return first
