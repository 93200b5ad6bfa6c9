"""Cuts a bucket of Muon parameters into batches whose scratch stays within the limit."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from .. import _core
from .._bucket import Bucket
from .._tensors import NAMES
from . import compact, programs
from .muon_rules import Rule, rule_for
from .scaling import Recipe


class Batch(NamedTuple):
    bucket: Bucket
    rule: Rule
    size: int
    """With padding."""
    scratch_bytes: int


def cut(bucket: Bucket, is_compiled: bool) -> Iterator[Batch]:
    """Compiled batches are padded to a size that does not depend on which members are active."""
    options, params = bucket.options, bucket.params
    if is_compiled:
        kind = type(params[0]), bucket.device, params[0].dtype
        inactive = (p for p in bucket.members if p.grad is None)
        params = params + [p for p in inactive if (type(p), p.device, p.dtype) == kind]
    rules = {s: rule_for(options, s, bucket.device) for s in dict.fromkeys(p.shape for p in params)}
    kinds = {}
    for at, (shape, rule) in enumerate(rules.items()):
        own = scratch_bytes(options, shape, rule, bucket.state_dtype)
        # Padding needs a weight, a gradient and a momentum of its own.
        own += is_compiled * 3 * shape.numel() * bucket.state_dtype.itemsize
        kinds[shape] = at, compact.scratch_bytes(bucket, shape, own)
    members = [(*kinds[p.shape], at < len(bucket.params)) for at, p in enumerate(params)]
    for chosen, padded_size in options.batches(members):
        size, shape = padded_size if is_compiled else len(chosen), params[chosen[0]].shape
        batch = Batch(bucket.take(chosen), rules[shape], size, size * kinds[shape][1])
        may_be_cut = size == 1 and batch.rule.view[0] > 1 and options.ns_backend != "plain"
        yield from _cut_stack(batch) if may_be_cut else [batch]


def _cut_stack(batch: Batch) -> Iterator[Batch]:
    """Cuts a large parameter along its first axis, where that keeps its matrices whole."""
    single, rule, shape = batch.bucket, batch.rule, batch.bucket.params[0].shape
    count, *each = rule.view
    units = 1 if rule.transposed and len(shape) == 2 else math.gcd(count, shape[0])
    unit_bytes, unit_rows = -(-batch.scratch_bytes // units), shape[0] // units
    limit = {"algorithm": "muon", "ns_batch_max_bytes": single.options.ns_batch_max_bytes}
    for chosen, _ in _core.Options(limit).batches([(0, unit_bytes, True)] * units):
        piece = compact.rows_of(single, slice(chosen[0] * unit_rows, (chosen[-1] + 1) * unit_rows))
        view = (count // units * len(chosen), *each)
        yield Batch(piece, rule._replace(view=view), 1, unit_bytes * len(chosen))  # type: ignore[arg-type]


def scratch_bytes(options: _core.Options, shape: torch.Size, rule: Rule, dtype: torch.dtype) -> int:
    """The most that the step of one parameter with state of this type allocates."""
    program = rule.parts[0].program
    working = programs.working_dtype(program)
    if not isinstance(program, Recipe):
        return options.scratch_bytes(shape, NAMES[dtype], NAMES[working])
    count, repeats, _, columns = rule.view
    whole, narrow = shape.numel() * dtype.itemsize, shape.numel() * working.itemsize
    squares = count * sum(min(repeats * part.size, columns) ** 2 for part in rule.parts)
    is_reordered = rule.transposed or repeats > 1
    # Beside the directions: the first X, this one and the next; R, P, Q and a product.
    iterating = 3 * narrow + 4 * squares * working.itemsize
    # Later: a copy of the weights for measuring, and one or two temporaries.
    ending = (2 + rule.cautious) * whole
    if rule.normuon_beta2 is not None:
        ending += 2 * narrow + max(whole, narrow)
    vectors = 64 * count * (len(rule.parts) + repeats * rule.view[2] * bool(rule.normuon_beta2))
    return (1 + is_reordered) * whole + max(iterating, ending) + vectors
