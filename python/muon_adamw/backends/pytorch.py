"""The back ends that run as PyTorch operations, on stacks of like-shaped parameters."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from .. import _core, compat
from .._bucket import Bucket, UpdateNorms
from .._state import State
from . import batches, compact, compiled, compiled_adamw, elementwise, muon_rules
from .elementwise import Rates
from .muon_rules import Rule
from .protocol import Operation


class TorchBackend:
    name = "torch"

    def checks_tensors(self, bucket: Bucket) -> bool:
        return False

    def prepare(self, buckets: list[Bucket], measure: bool) -> list[Operation]:
        muon = [
            _prepare_batch(batch, measure)
            for bucket in buckets
            if bucket.algorithm == "muon"
            for batch in batches.cut(bucket, compiled.is_asked(bucket.options, bucket.device))
        ]
        others = (compiled_adamw.prepare(b, measure) for b in buckets if b.algorithm != "muon")
        return muon + [operation for each in others for operation in each]

    def prepare_momentum(self, blocks: Bucket, directions: list[Tensor] | None) -> Operation:
        if blocks.is_compact:
            return compact.elementwise(blocks, _advance_momenta, ("moments",), directions)
        run = partial(_advance_momenta, blocks, directions)
        return Operation(run, _float_bytes(blocks), blocks.device)

    def prepare_orthogonalize(
        self, options: _core.Options, directions: Tensor, updates: Tensor, states: list[State]
    ) -> Operation:
        shape, device = directions.shape[1:], directions.device
        rule = muon_rules.rule_for(options, shape, device)
        arguments = rule, Rates(0.0, options.momentum, 0.0, None), directions, updates, states
        function: Callable[..., None] = muon_rules.orthogonalize_
        if compiled.is_asked(options, device):
            with rule.precision(device):
                compiled.warm_up(function, *arguments)
            function = partial(compiled.call, function)

        def run() -> None:
            with rule.precision(device):
                function(*arguments)

        scratch = len(directions) * batches.scratch_bytes(options, shape, rule, directions.dtype)
        return Operation(run, scratch, device)

    def prepare_update(self, blocks: Bucket, updates: list[Tensor], measure: bool) -> Operation:
        run = partial(_descend, measure=measure)
        if blocks.is_compact:
            return compact.elementwise(blocks, run, ("weights",), updates)
        copies = 2 + measure + blocks.options.cautious_decay
        return Operation(
            partial(run, blocks, updates), copies * _float_bytes(blocks), blocks.device
        )


class PlainBackend(TorchBackend):
    """The same, but for the iteration that `programs` picks."""

    name = "plain"


def _rates(bucket: Bucket) -> Rates:
    return Rates(bucket.lr, bucket.options.momentum, bucket.options.weight_decay, bucket.skip)


def _prepare_batch(batch: batches.Batch, measure: bool) -> Operation:
    bucket, rule, rates = batch.bucket, batch.rule, _rates(batch.bucket)
    states = [{name: state[name] for name in bucket.state_names} for state in bucket.states]
    columns: list[list[Any]] = [bucket.params, bucket.grads, states]
    if compiled.is_asked(bucket.options, bucket.device):
        rest, padding = (compiled.first_row(bucket), measure), batch.size - len(states)
        with rule.precision(bucket.device):
            padded = (each + each[:1] * padding for each in columns)
            compiled.warm_up(_step_each_decoded, rule, rates, *padded, *rest)

        def step() -> tuple[Tensor, Tensor] | None:
            padded = (each + compiled.zeros_like(each[:1] * padding) for each in columns)
            return compiled.call(_step_each_decoded, rule, rates, *padded, *rest)
    else:
        arguments = bucket.params, bucket.grads, states, compact.first_row(bucket), measure
        step = partial(_step_decoded, rule, rates, *arguments)

    def run() -> list[UpdateNorms]:
        with rule.precision(bucket.device):
            norms = step()
        return [bucket.norms(*norms)] if norms else []

    return Operation(run, batch.scratch_bytes, bucket.device)


def _step_decoded(
    rule: Rule,
    rates: Rates,
    params: list[Tensor],
    grads: list[Tensor],
    states: list[State],
    first_row: int,
    measure: bool,
) -> tuple[Tensor, Tensor] | None:
    floats = compact.load(params, states)
    norms = muon_rules.step_(rule, rates, floats.params, grads, floats.states, measure)
    compact.store(params, states, floats, first_row, rates.skip)
    return norms


def _step_each_decoded(
    rule: Rule,
    rates: Rates,
    params: list[Tensor],
    grads: list[Tensor],
    states: list[State],
    first_row: Tensor,
    measure: bool,
) -> tuple[Tensor, Tensor] | None:
    """Decodes each parameter alone, because the compiler fuses nothing across a stack."""
    each = [compact.load([p], [state]) for p, state in zip(params, states, strict=True)]
    weights, decoded = [own.params[0] for own in each], [own.states[0] for own in each]
    norms = muon_rules.step_(rule, rates, weights, grads, decoded, measure)
    for p, state, floats in zip(params, states, each, strict=True):
        compact.store([p], [state], floats, first_row, rates.skip)
    return norms


def _advance_momenta(blocks: Bucket, directions: list[Tensor] | None) -> None:
    options, rates, momenta = blocks.options, _rates(blocks), blocks.state(_core.MOMENTUM)
    if options.maximize or not (options.momentum and elementwise.is_fused(momenta)):
        for at, (grad, momentum) in enumerate(zip(blocks.grads, momenta, strict=True)):
            direction = elementwise.advance_(
                grad, momentum, rates, options.nesterov, options.maximize
            )
            if directions:
                directions[at].copy_(direction)
        return
    if directions and directions[0].dtype == momenta[0].dtype and elementwise.is_fused(directions):
        compat.copy_all(directions, blocks.grads)
        elementwise.advance_fused_(directions, momenta, rates, options.nesterov)
        return
    _, slots = elementwise.gather(blocks.grads, momenta[0].dtype)
    elementwise.advance_fused_(slots, momenta, rates, options.nesterov or not directions)
    compat.copy_all(directions or [], slots)


def _descend(blocks: Bucket, updates: list[Tensor], measure: bool) -> list[UpdateNorms]:
    flat, slots = elementwise.gather(updates, blocks.state_dtype)
    arguments = blocks.params, flat, slots, _rates(blocks), blocks.options.cautious_decay
    if measure:
        write = partial(elementwise.descend_, *arguments)
        return [blocks.norms(*elementwise.measured(blocks.params, write))]
    elementwise.descend_(*arguments)
    return []


def _float_bytes(bucket: Bucket) -> int:
    return sum(map(Tensor.numel, bucket.params)) * bucket.state_dtype.itemsize
