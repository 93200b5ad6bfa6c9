"""`lr_scale="graft_adamw"` as PyTorch operations. docs/auto.md has the formulas.

Muon gives the direction and Adam the length, as in the grafting of Agarwal et al. Each function
takes matrices of shape (count, repeats, rows, columns).
"""

import math

import torch
from torch import Tensor

from .. import _core


def rms(matrices: Tensor) -> Tensor:
    """The root mean square of each, without overflow or underflow on the way."""
    amax = torch.linalg.vector_norm(matrices, math.inf, dim=(1, 2, 3), keepdim=True)
    amax.clamp_min_(torch.finfo(amax.dtype).tiny)
    rows = torch.linalg.vector_norm(matrices / amax, dim=3)  # Short sums lose fewer digits.
    norms: Tensor = torch.linalg.vector_norm(rows, dim=(1, 2))
    return norms.div_(math.sqrt(matrices[0].numel())).mul_(amax.flatten())


def normalize_(matrices: Tensor) -> Tensor:
    """Gives each a root mean square of 1, and returns what it was."""
    before = rms(matrices)
    matrices.div_(before.clamp_min(torch.finfo(before.dtype).tiny).view(-1, 1, 1, 1))
    return before


def rescale_(
    updates: Tensor,
    normalized: Tensor,
    direction_rms: Tensor,
    gradient_mean_square: Tensor,
    statistics: Tensor,
    options: _core.Options,
) -> None:
    """Advances the `statistics`, and scales the orthogonalised `updates` of `normalized`."""
    mu, beta2 = options.momentum, options.betas[1]
    second_moment, count, weight = statistics.unbind(1)
    second_moment.mul_(beta2).add_(gradient_mean_square, alpha=1 - beta2)
    count.add_(1)
    weight.mul_(mu).add_(1)

    correction = -torch.expm1(count * (math.log(beta2) if beta2 else -math.inf))
    average_rms = direction_rms / (1 + mu * weight if options.nesterov else weight)
    # The floor is the update clipping of Adafactor (Shazeer and Stern).
    root = torch.maximum(second_moment.sqrt() / correction.sqrt(), average_rms)
    noise = math.sqrt((1 - mu) / (1 + mu))
    damping = (average_rms / root / noise).clamp(_core.GRAFT_MIN_DAMPING, 1)
    alignment = (normalized * updates).mean(dim=(1, 2, 3))
    factor = _core.GRAFT_FACTOR * damping * (average_rms / (root + options.eps)) / alignment
    factor = factor.where((alignment > 0) & factor.isfinite(), 0)
    _, repeats, rows, columns = updates.shape
    limit = (count * max(repeats * rows, columns)).sqrt()
    updates.mul_(factor.minimum(limit).view(-1, 1, 1, 1))
