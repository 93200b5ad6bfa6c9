"""The back ends that run as PyTorch operations, on stacks of like-shaped parameters."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from .. import _core, compat
from .._bucket import Bucket, UpdateNorms
from .._state import State
from .._tensors import NAMES
from . import adamw, compact, muon_rules, programs
from .protocol import Operation

COMPILED_DEVICES = {"cuda"}
SHAPING_OPTIONS = [
    n for n, _ in _core.Options.defaults() if n.startswith(("ns_", "muon_", "lr_scale"))
]

_warmed_up: set[object] = set()


class TorchBackend:
    name = "torch"

    def checks_tensors(self, bucket: Bucket) -> bool:
        return False

    def prepare(self, buckets: list[Bucket], measure: bool) -> list[Operation]:
        muon = [bucket for bucket in buckets if bucket.algorithm == "muon"]
        others = [adamw.prepare(b, measure) for b in buckets if b.algorithm != "muon"]
        return [batch for bucket in muon for batch in self._batches(bucket, measure)] + others

    def step(self, bucket: Bucket, measure: bool) -> list[UpdateNorms]:
        """Steps a bucket now, within an operation that has reserved the scratch."""
        return [norms for each in self.prepare([bucket], measure) for norms in each.run() or ()]

    def _batches(self, bucket: Bucket, measure: bool) -> Iterator[Operation]:
        options, params = bucket.options, bucket.params
        first = params[0].new_empty((), dtype=bucket.state_dtype)
        if pads := _is_compiled(options, first):  # Inactive ones count too, to keep it stable.
            kind = type(params[0]), bucket.device, params[0].dtype
            inactive = (p for p in bucket.members if p.grad is None)
            params = params + [p for p in inactive if (type(p), p.device, p.dtype) == kind]
        shapes = {
            shape: (at, compact.scratch_bytes(bucket, shape, _scratch_bytes(options, shape, first)))
            for at, shape in enumerate(dict.fromkeys(p.shape for p in params))
        }
        members = [(*shapes[p.shape], at < len(bucket.params)) for at, p in enumerate(params)]
        for batch, padded_size in options.batches(members):
            size = padded_size if pads else len(batch)
            self._warm_up(options, first.expand(params[batch[0]].shape), size)
            run = partial(self._step_batch, bucket.take(batch), size, measure)
            yield Operation(run, size * members[batch[0]][1], bucket.device)

    def _step_batch(self, batch: Bucket, size: int, measure: bool) -> list[UpdateNorms]:
        with compact.decoded(batch) as twin:
            return self._step_floats(twin, size, measure)

    def _step_floats(self, bucket: Bucket, size: int, measure: bool) -> list[UpdateNorms]:
        options, states, momenta = bucket.options, bucket.states, bucket.state(_core.MOMENTUM)
        stack = muon_rules.stack_like(momenta, bucket.grads)
        if _core.GRAFT in bucket.state_names:
            pairs = zip(states, muon_rules.mean_squares(options, stack).unbind(), strict=True)
            states = [state | {_core.GRADIENT_MEAN_SQUARE: each} for state, each in pairs]
        muon_rules.update_momentum(options, stack, momenta)
        if padding := size - len(states):
            stack = torch.cat([stack, stack.new_zeros(padding, *stack.shape[1:])])
        stack = muon_rules.orthogonalize(options, stack, states, self._iterate)[: len(states)]
        return muon_rules.update_weights(bucket, bucket.weights, stack, measure)

    def _iterate(self, matrices: Tensor, options: _core.Options, per_parameter: int) -> Tensor:
        return programs.orthogonalize(matrices, options, _is_compiled(options, matrices))

    def _warm_up(self, options: _core.Options, like: Tensor, count: int) -> None:
        """Compiles now, so that a failure to compile leaves the step untaken."""
        if _is_compiled(options, like):
            settings = [getattr(options, name) for name in SHAPING_OPTIONS]
            if (key := (count, like.shape, like.dtype, like.device, *settings)) not in _warmed_up:
                zeros = like.new_zeros(count, *like.shape)
                muon_rules.orthogonalize(options, zeros, [], self._iterate)
                _warmed_up.add(key)

    def prepare_masters(self, buckets: list[Bucket]) -> tuple[list[Operation], list[Operation]]:
        before = []
        for bucket in buckets:
            shapes: dict[torch.Size, int] = {}
            # Stacks of the parameters and the masters, and both rounded, compared and widened.
            members = [
                (shapes.setdefault(p.shape, len(shapes)), 13 * p.numel(), True)
                for p in bucket.params
            ]
            for batch, _ in bucket.options.batches(members):
                run = partial(_take_outside_writes, bucket, batch)
                before.append(Operation(run, len(batch) * members[batch[0]][1], bucket.device))
        return before, [Operation(partial(compat.copy_all, b.params, b.weights)) for b in buckets]

    def prepare_momentum(self, blocks: Bucket, directions: list[Tensor] | None) -> Operation:
        def run(blocks: Bucket, directions: list[Tensor] | None) -> None:
            momenta = blocks.state(_core.MOMENTUM)
            stack = muon_rules.stack_like(momenta, blocks.grads)
            muon_rules.update_momentum(blocks.options, stack, momenta)
            if directions:
                compat.copy_all(directions, stack.unbind())

        if blocks.is_compact:
            return compact.elementwise(blocks, run, ("moments",), directions)
        return Operation(partial(run, blocks, directions), _stack_bytes(blocks), blocks.device)

    def prepare_orthogonalize(
        self, options: _core.Options, directions: Tensor, updates: Tensor, states: list[State]
    ) -> Operation:
        def run() -> None:
            updates.copy_(muon_rules.orthogonalize(options, directions, states, self._iterate))

        self._warm_up(options, directions[0], len(directions))
        scratch = len(directions) * _scratch_bytes(options, directions.shape[1:], directions)
        return Operation(run, scratch, directions.device)

    def prepare_update(self, blocks: Bucket, updates: list[Tensor], measure: bool) -> Operation:
        def run(blocks: Bucket, updates: list[Tensor]) -> list[UpdateNorms]:
            stack = muon_rules.stack_like(blocks.weights, updates)
            return muon_rules.update_weights(blocks, blocks.weights, stack, measure)

        if blocks.is_compact:
            return compact.elementwise(blocks, run, ("weights",), updates)
        return Operation(partial(run, blocks, updates), 3 * _stack_bytes(blocks), blocks.device)


class PlainBackend(TorchBackend):
    name = "plain"

    def _iterate(self, matrices: Tensor, options: _core.Options, per_parameter: int) -> Tensor:
        """One parameter at a time, because a batched product may round differently."""
        iterate = super()._iterate
        each = [iterate(own.squeeze(0), options, 1) for own in matrices.split(per_parameter)]
        return torch.stack(each).to(matrices.dtype)


def _is_compiled(options: _core.Options, like: Tensor) -> bool:
    return bool(options.ns_compile) and like.device.type in COMPILED_DEVICES


def _scratch_bytes(options: _core.Options, shape: torch.Size, state: Tensor) -> int:
    working = programs.working_dtype(options, state.device)
    return options.scratch_bytes(shape, NAMES[state.dtype], working)


def _stack_bytes(bucket: Bucket) -> int:
    return len(bucket.params) * bucket.params[0].numel() * bucket.state_dtype.itemsize


def _take_outside_writes(bucket: Bucket, batch: list[int]) -> None:
    """An element that is no longer its rounded master was written by the user, and is kept."""
    params, masters = [bucket.params[at] for at in batch], [bucket.weights[at] for at in batch]
    alone = len(batch) == 1
    parameter = params[0] if alone else torch.stack(params)
    master = masters[0] if alone else torch.stack(masters)
    torch.where(master.to(parameter.dtype) == parameter, master, parameter, out=master)
    if not alone:
        compat.copy_all(masters, master.unbind())
