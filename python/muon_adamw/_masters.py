"""Keeps half-precision parameters and their float32 master copies in step."""

import torch

from ._work import Work


def take_outside_writes(work: Work) -> None:
    """An entry that is no longer its rounded master was written by the user, and replaces it."""
    buckets: dict[torch.Size, int] = {}
    members = [
        # Stacking saves launches on a device, and only costs time on the host.
        (at if work.on_host else buckets.setdefault(p.shape, len(buckets)), 13 * p.numel(), True)
        for at, p in enumerate(work.params)
    ]
    for batch, _ in work.options.batches(members):
        params, masters = [work.params[at] for at in batch], [work.weights[at] for at in batch]
        alone = len(batch) == 1
        parameter = params[0] if alone else torch.stack(params)
        master = masters[0] if alone else torch.stack(masters)
        torch.where(master.to(parameter.dtype) == parameter, master, parameter, out=master)
        if not alone:
            torch._foreach_copy_(masters, master.unbind())


def round_into_parameters(work: Work) -> None:
    torch._foreach_copy_(work.params, work.weights)
