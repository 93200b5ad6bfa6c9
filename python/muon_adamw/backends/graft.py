"""`lr_scale="graft_adamw"` as PyTorch operations. docs/auto.md has the formulas.

Muon gives the direction and Adam the length, as in the grafting of Agarwal et al.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _core

_FACTOR, _MIN_DAMPING = _core.GRAFT_FACTOR, _core.GRAFT_MIN_DAMPING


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
    second_moment, count, weight = statistics.unbind(1)
    second_moment.lerp_(gradient_mean_square, 1 - graft.beta2)
    count.add_(1)
    weight.mul_(mu).add_(1)

    correction = -torch.expm1(count * (math.log(graft.beta2) if graft.beta2 else -math.inf))
    average_rms = direction_rms / (1 + mu * weight if graft.nesterov else weight)
    # The floor is the update clipping of Adafactor (Shazeer and Stern).
    root = torch.maximum(second_moment.sqrt() / correction.sqrt(), average_rms)
    noise = ((1 - mu) / (1 + mu)) ** 0.5
    damping = (average_rms / root * (_FACTOR / noise)).clamp(_FACTOR * _MIN_DAMPING, _FACTOR)
    factor = damping * (average_rms / (root + graft.eps)) / alignment
    # It is zero unless the alignment is positive and finite.
    factor = factor.nan_to_num(0.0, 0.0, 0.0).clamp_min(0)
    return factor.minimum((count * long_side).sqrt())
