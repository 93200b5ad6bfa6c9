"""`lr_scale="graft_adamw"` as PyTorch operations. docs/auto.md has the formulas.

Muon gives the direction and Adam the length, as in the grafting of Agarwal et al.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _core

_SIGNAL, _MIN_DAMPING = _core.GRAFT_SIGNAL, _core.GRAFT_MIN_DAMPING
_GROWTH, _SLACK, _AVERAGING = _core.GRAFT_GROWTH, _core.GRAFT_SLACK, _core.GRAFT_AVERAGING


class Graft(NamedTuple):
    beta2: float
    eps: float
    nesterov: bool


def advance_(
    statistics: Tensor,
    graft: Graft,
    mu: Tensor | float,
    gradient_mean_square: Tensor,
    direction_rms: Tensor,
    alignment: Tensor,
    long_side: int,
) -> Tensor:
    """Advances the (count, 3) `statistics`, and returns the factor on each orthogonalised matrix.

    `alignment` is the mean of that matrix times the direction at a root mean square of 1.
    """
    second_moment, count, usual = statistics.unbind(1)
    count.add_(1)
    correction = -torch.expm1(count * (math.log(graft.beta2) if graft.beta2 else -math.inf))
    # The first gradient stands for all steps so far.
    second_moment.lerp_(gradient_mean_square, correction.where(second_moment == 0, 1 - graft.beta2))

    # The sums of the weights that the direction gives the gradients, and of their squares.
    weight = (1 - mu**count) / (1 - mu)
    squares = weight * (2 - (1 - mu) * weight) / (1 + mu)
    if graft.nesterov:
        weight, squares = 1 + mu * weight, 1 + 2 * mu + mu * mu * squares
    average_rms = direction_rms / weight
    # The floor is the update clipping of Adafactor (Shazeer and Stern).
    root = torch.maximum(second_moment.sqrt() / correction.sqrt(), average_rms) + graft.eps
    signal = direction_rms / root / (_SIGNAL * squares.sqrt())
    damping = signal.pow(3).clamp(_MIN_DAMPING, 1)
    size = damping * (average_rms / root) / (alignment * math.sqrt(long_side))
    # It is zero unless the alignment is positive and finite.
    size = size.nan_to_num(0.0, 0.0, 0.0).clamp_min(0).minimum(_GROWTH * usual + _SLACK)
    # A zero gradient, as of an expert without tokens, says nothing about the usual size.
    usual.lerp_(size.to(usual.dtype), gradient_mean_square.sign() * _AVERAGING)
    return size * math.sqrt(long_side)
