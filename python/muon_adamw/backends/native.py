"""The Rust core's CPU kernels, on PyTorch's tensors in place."""

import torch
from torch import Tensor

from .. import _core
from .._work import Movement, Work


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
    moments = None if row_moments is None else _views(row_moments, _core.ROW_MOMENT)
    jobs = _core.Jobs(options, _views(directions, "data"), _views(updates, "result"), None, moments)
    cpu.run([jobs], False, torch.get_num_threads())


def accumulate(
    options: _core.Options,
    grads: list[Tensor],
    momenta: list[Tensor],
    directions: list[Tensor] | None,
) -> None:
    """Updates the momenta, and writes the directions if there is a place for them."""
    places = None if directions is None else _views(directions, "direction")
    given = _views(grads, "gradient"), _views(momenta, _core.MOMENTUM)
    _core.accumulate(options, *given, places, torch.get_num_threads())


def apply(
    options: _core.Options, updates: list[Tensor], weights: list[Tensor], measure: bool
) -> Movement:
    """Decays the weights and subtracts finished updates."""
    given = _views(updates, "update"), _views(weights, "weight")
    return Movement(*_core.apply(options, *given, measure, torch.get_num_threads()))


def _views(tensors: list[Tensor], role: str) -> _core.Tensors:
    return _core.Tensors(tensors, role, lambda _: "matrix")
