"""The error of an optimizer's first update, against the same update in float64."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .contenders import LR, A, B, C, Contender, ours
from .workloads import linear

# They choose how an update is computed, and not which update it is.
_ARITHMETIC = ("ns_backend", "ns_compile", "ns_dtype", "state_dtype", "capturable")


def first_step_error(contender: Contender, exact: Mapping[int, Tensor]) -> float:
    """The largest relative error, given the exact updates by the positions of their weights."""
    contender.step()
    errors = [
        (contender.first_matrices[at].to(update.device).double() - update).norm() / update.norm()
        for at, update in exact.items()
    ]
    return float(torch.stack(errors).max())


def exact_first_update(gradient: Tensor) -> Tensor:
    """Through the eigenvalues of the Gram matrix, so that it shares no code with a contender."""
    if gradient.size(0) > gradient.size(1):
        return exact_first_update(gradient.T).T
    x = _in_float64(gradient)
    x = x / x.norm()
    squares, vectors = torch.linalg.eigh(x @ x.T)
    factors = torch.ones_like(squares)
    for _ in range(5):
        polynomial = A + B * squares + C * squares**2
        factors, squares = factors * polynomial, squares * polynomial**2
    update: Tensor = -LR * 0.2 * x.size(1) ** 0.5 * (vectors * factors @ vectors.T) @ x
    return update


def plain_first_update(gradient: Tensor, options: Mapping[str, Any]) -> Tensor:
    """For any options: what the plain back end makes of them in float64."""
    kept = {name: value for name, value in options.items() if name not in _ARITHMETIC}
    workload, grads = [linear(*gradient.shape)], [_in_float64(gradient)]
    plain = ours(workload, grads, **kept, ns_backend="plain", ns_dtype=torch.float64)
    plain.step()
    return plain.first_matrices[0]


def _in_float64(matrix: Tensor) -> Tensor:
    """Apple's GPUs, and some of Intel's, do not have that type."""
    return (matrix if matrix.is_cuda else matrix.cpu()).double()
