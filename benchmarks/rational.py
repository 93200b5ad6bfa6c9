"""The rational methods for `benchmarks.step`, each beside PyTorch running the same formula."""

from functools import partial

import torch
from torch import Tensor

from muon_adamw.tools.benchmark.contenders import LR, Builder, ours

from .contenders import batched_loop

FORMULAS = {
    "halley": (1.431882, [(0.0476796, 2.68123e-4)]),
    "zolotarev": (0.96194, [(0.00921883, 1.89608e-5), (0.185278, 0.00918606)]),
}


def _formula(method: str, x: Tensor) -> Tensor:
    """For normalised, wide matrices."""
    constant, fractions = FORMULAS[method]
    gram, identity = x @ x.mT, torch.eye(x.size(-2), dtype=x.dtype, device=x.device)
    q = constant * identity
    for weight, shift in fractions:
        factor = torch.linalg.cholesky_ex(gram.add(identity, alpha=shift)).L
        q = q.add(torch.cholesky_inverse(factor), alpha=weight)
    return q @ x


def exact_first_update(method: str, gradient: Tensor) -> Tensor:
    if gradient.size(0) > gradient.size(1):
        return exact_first_update(method, gradient.T).T
    x = gradient.double() / gradient.double().norm()
    return _formula(method, x).mul(-LR * 0.2 * x.size(1) ** 0.5)


def builders(method: str) -> dict[str, Builder]:
    """Ours, and then PyTorch's. That is in float32, because it factors nothing in 16 bits."""
    formula = partial(batched_loop, dtype=torch.float32, orthogonalize=partial(_formula, method))
    return {f"ours {method}": partial(ours, ns_method=method), f"{method} f32": formula}
