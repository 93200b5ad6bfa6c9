"""Keeps half-precision parameters and their float32 master copies in step."""

import torch

from . import _core, backends
from ._work import Work


class Masters:
    """Those of one work. Building one checks its tensors, and changes nothing."""

    def __init__(self, work: Work) -> None:
        self._work = work
        self._native = None
        if work.on_host and backends.choose(work.options, work.params[0]) == "native":
            views = work.views(work.params, "weight"), work.views(work.weights, _core.MASTER)
            self._native = _core.Masters(*views)

    def take_outside_writes(self) -> None:
        """An entry that is no longer its rounded master was written by the user: it replaces it."""
        if self._native:
            self._native.take_outside_writes(torch.get_num_threads())
            return
        work, shapes = self._work, dict[torch.Size, int]()  # Stacking saves launches.
        members = [
            (shapes.setdefault(p.shape, len(shapes)), 13 * p.numel(), True) for p in work.params
        ]
        for batch, _ in work.options.batches(members):
            params, masters = [work.params[at] for at in batch], [work.weights[at] for at in batch]
            alone = len(batch) == 1
            parameter = params[0] if alone else torch.stack(params)
            master = masters[0] if alone else torch.stack(masters)
            torch.where(master.to(parameter.dtype) == parameter, master, parameter, out=master)
            if not alone:
                torch._foreach_copy_(masters, master.unbind())

    def round_into_parameters(self) -> None:
        if self._native:
            self._native.round_into_parameters(torch.get_num_threads())
        else:
            torch._foreach_copy_(self._work.params, self._work.weights)
