"""The Rust core's CPU kernels, on PyTorch's tensors in place."""

import torch
from torch import Tensor

from .. import _core
from .._work import Work


def prepare(work: Work) -> _core.Jobs:
    """Views of everything that a step touches. The core checks them when it runs."""
    rows = _core.ROW_MOMENT
    return _core.Jobs(
        work.options,
        work.host_grads,
        work.views(work.weights, "weight"),
        work.views(work.state(_core.MOMENTUM), _core.MOMENTUM),
        None if work.options.normuon_beta2 is None else work.views(work.state(rows), rows),
    )


def orthogonalize(
    cpu: _core.Cpu,
    options: _core.Options,
    directions: list[Tensor],
    updates: list[Tensor],
    row_moments: list[Tensor] | None = None,
) -> None:
    """Writes the scaled, orthogonalised matrices of each direction to its update."""

    def views(tensors: list[Tensor], role: str) -> _core.Tensors:
        return _core.Tensors(tensors, role, lambda _: "matrix")

    moments = None if row_moments is None else views(row_moments, _core.ROW_MOMENT)
    jobs = _core.Jobs(options, views(directions, "data"), views(updates, "result"), None, moments)
    cpu.run([jobs], False, torch.get_num_threads())
