"""Keeps half-precision parameters and their float32 master copies in step."""

from collections.abc import Iterable

import torch

from . import _core, backends
from ._work import Work


class Masters:
    """The master weights of some works. Building one checks their tensors, and changes nothing."""

    def __init__(self, works: Iterable[Work]) -> None:
        self._others: list[Work] = []
        native = []
        for work in (work for work in works if work.has_masters):
            if work.on_host and backends.choose(work.options, work.params[0]) == "native":
                native.append(
                    (work.views(work.params, "weight"), work.views(work.weights, _core.MASTER))
                )
            else:
                self._others.append(work)
        self._native = _core.Masters(native)

    def take_outside_writes(self) -> None:
        """An entry that is no longer its rounded master was written by the user, and is kept."""
        self._native.take_outside_writes(torch.get_num_threads())
        for work in self._others:
            _take_outside_writes_in_stacks(work)

    def round_into_parameters(self) -> None:
        self._native.round_into_parameters(torch.get_num_threads())
        for work in self._others:
            torch._foreach_copy_(work.params, work.weights)


def _take_outside_writes_in_stacks(work: Work) -> None:
    buckets: dict[torch.Size, int] = {}
    members = [
        (buckets.setdefault(p.shape, len(buckets)), 13 * p.numel(), True) for p in work.params
    ]
    for batch, _ in work.options.batches(members):
        params, masters = [work.params[at] for at in batch], [work.weights[at] for at in batch]
        alone = len(batch) == 1
        parameter = params[0] if alone else torch.stack(params)
        master = masters[0] if alone else torch.stack(masters)
        torch.where(master.to(parameter.dtype) == parameter, master, parameter, out=master)
        if not alone:
            torch._foreach_copy_(masters, master.unbind())
