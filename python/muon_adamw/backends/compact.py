"""Lets the float32 formulas step half-precision parameters, and moments of 8 or 16 bits.

A bounded part of a bucket is decoded into float32 stacks, stepped, and encoded again.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from .. import _core, _storage, compat
from .._bucket import Bucket, UpdateNorms
from .._state import State
from .protocol import Operation

Part = Literal["weights", "moments"]
BOTH: tuple[Part, ...] = ("weights", "moments")

# The most elements that an elementwise rule decodes at a time. The host's stay in its cache.
_HOST_PIECE = 1 << 18
_DEVICE_PIECE = 1 << 24
# Bytes for each element: what encoding allocates at its peak, and what an elementwise rule does.
_ROUNDING_BYTES, _QUANTIZING_BYTES, _RULE_BYTES = 16, 32, 12

_FLOAT32_ENTRIES = {
    entry.name: entry
    for side in ("muon", "adamw")
    for entry in _core.Options({"algorithm": side, "amsgrad": True}).state_schema((1, 1), "float32")
}
_ONLY_STORAGE = (_core.SCALES, _core.ROUNDING_COUNTER, *_storage.MASTERS)


class Floats(NamedTuple):
    """Parameters and state in float32, and the stacks of which the decoded ones are views."""

    params: list[Tensor]
    states: list[State]
    weights: Tensor | None
    moments: dict[str, Tensor]


def scratch_bytes(bucket: Bucket, shape: torch.Size, rule_bytes: int) -> int:
    """The peak for one parameter, whose step in float32 allocates `rule_bytes`."""
    if not bucket.is_compact:
        return rule_bytes
    stacks = 4 * (bucket.is_half + len(_encoded_moments(bucket)))
    has_codes = any(name.endswith(_core.CODES) for name in bucket.state_names)
    encoding = _QUANTIZING_BYTES if has_codes else _ROUNDING_BYTES
    return stacks * shape.numel() + max(rule_bytes, encoding * shape.numel())


@contextmanager
def decoded(bucket: Bucket, parts: tuple[Part, ...] = BOTH) -> Iterator[Bucket]:
    """A float32 twin of a bucket of one shape and offset. What is written to it is then stored."""
    if not bucket.is_compact:
        yield bucket
        return
    floats = load(bucket.params, bucket.states, parts)
    yield replace(
        bucket,
        params=floats.params,
        states=floats.states,
        entries=[
            _FLOAT32_ENTRIES.get(entry.name.removesuffix(_core.CODES), entry)
            for entry in bucket.entries
            if not entry.name.endswith(_ONLY_STORAGE)
        ],
    )
    store(bucket.params, bucket.states, floats, first_row(bucket), bucket.skip)


def first_row(bucket: Bucket) -> int:
    return bucket.offsets[0] // max(bucket.params[0].shape[1:].numel(), 1) if bucket.offsets else 0


def load(params: list[Tensor], states: list[State], parts: tuple[Part, ...] = BOTH) -> Floats:
    """`decoded` for the compiler, which traces only tensors. What is not encoded is not copied."""
    moments = {
        name: _storage.load_moment(states, name)
        for name in (_storage.MOMENTS if "moments" in parts else ())
        if (stored := _storage.moment_of(states[0], name)) is not None and stored.itemsize < 4
    }
    has_weights = params[0].itemsize == 2 and "weights" in parts
    weights = _storage.load_weights(params, states) if has_weights else None
    columns = {name: stack.unbind() for name, stack in moments.items()}
    if columns:
        states = [s | {n: c[at] for n, c in columns.items()} for at, s in enumerate(states)]
    return Floats(params if weights is None else list(weights.unbind()), states, weights, moments)


def store(
    params: list[Tensor],
    states: list[State],
    floats: Floats,
    first_row: int | Tensor,
    skip: Tensor | None,
) -> None:
    has_masters = any(name in states[0] for name in _storage.MASTERS)
    is_random = floats.moments or (floats.weights is not None and not has_masters)
    noise = _storage.noise(states, params[0].shape, first_row) if is_random else None
    for name, stack in floats.moments.items():
        _storage.store_moment(states, name, stack, noise, skip)
    if floats.weights is not None:
        _storage.store_weights(params, states, floats.weights, noise)


def elementwise(
    bucket: Bucket,
    rule: Callable[[Bucket, list[Tensor]], list[UpdateNorms] | None],
    parts: tuple[Part, ...] = BOTH,
    operands: Sequence[Tensor] | None = None,
) -> Operation:
    """Runs a rule that treats every element alone on decoded pieces of a bucket of any shapes.

    The rule also gets the same piece of the `operands`, of which each parameter has one.
    """
    listed = list(pieces(bucket, operands))

    def run() -> list[UpdateNorms]:
        norms: list[UpdateNorms] = []
        for piece, own_operands in listed:
            with decoded(piece, parts) as twin:
                norms += rule(twin, own_operands) or ()
            del twin  # Its stacks make room for the next ones.
        return norms

    sizes = (len(piece.params) * piece_bytes(piece, piece.params[0].shape) for piece, _ in listed)
    return Operation(run, max(sizes), bucket.device)


def count_step(bucket: Bucket) -> Operation:
    """Ends the step of any back end, so that the next one draws other noise."""
    name = _core.ROUNDING_COUNTER
    counters = bucket.state(name) if name in bucket.state_names else []

    def run() -> None:
        if counters and (bucket.on_host or bucket.skip is not None):
            one = counters[0].new_ones(()) if bucket.skip is None else (bucket.skip == 0).int()
            compat.foreach_add_(counters, one, alpha=1)
        elif counters:
            compat.foreach_add_(counters, 1)

    return Operation(run)


def pieces(
    bucket: Bucket, operands: Sequence[Tensor] | None
) -> Iterator[tuple[Bucket, list[Tensor]]]:
    """Stacks of small parameters, and rows of large ones."""
    most = _HOST_PIECE if bucket.on_host else _DEVICE_PIECE
    if budget := bucket.options.ns_batch_max_bytes:
        most = min(most, budget // piece_bytes(bucket, torch.Size([1])))
    alike: dict[tuple[torch.Size, int], list[int]] = defaultdict(list)
    for at, parameter in enumerate(bucket.params):
        alike[parameter.shape, bucket.offsets[at] if bucket.offsets else 0].append(at)
    for (shape, _), members in alike.items():
        count = max(most // max(shape.numel(), 1), 1)
        for batch in (members[at : at + count] for at in range(0, len(members), count)):
            whole, own = bucket.take(batch), [operands[at] for at in batch] if operands else []
            if shape.numel() <= max(most, 1):
                yield whole, own
                continue
            for rows in _storage.row_ranges(shape, most):
                yield rows_of(whole, rows), [operand[rows] for operand in own]


def rows_of(single: Bucket, rows: slice) -> Bucket:
    """A piece of one parameter. For Muon's whole step, it must hold whole matrices."""
    (parameter,), (grad,), state = single.params, single.grads, dict(single.states[0])
    for entry in single.entries:
        if entry.sharding in ("like_parameter", "per_block"):
            state[entry.name] = state[entry.name][rows]
        elif entry.sharding in ("per_row", "per_matrix") and entry.name in state:
            whole = state[entry.name]
            start, stop, _ = (
                at * len(whole) // len(parameter) for at in rows.indices(len(parameter))
            )
            state[entry.name] = whole[start:stop]
        elif entry.name == "step" and rows.start:  # AdamW advances the count that it is given.
            state[entry.name] = state[entry.name].clone()
    offset = (single.offsets or [0])[0] + rows.start * parameter.shape[1:].numel()
    return replace(
        single, params=[parameter[rows]], grads=[grad[rows]], states=[state], offsets=[offset]
    )


def piece_bytes(bucket: Bucket, shape: torch.Size) -> int:
    return scratch_bytes(bucket, shape, _RULE_BYTES * shape.numel())


def _encoded_moments(bucket: Bucket) -> list[str]:
    names = (e.name.removesuffix(_core.CODES) for e in bucket.entries if e.dtype != "float32")
    return [name for name in names if name in _storage.MOMENTS]
