"""Newton-Schulz orthogonalisation as a function of its own."""

import threading

import torch
from torch import Tensor

from . import _core, compat
from ._tensors import NAMES, on_host, storage_fault
from .backends import Backends, programs

_MOST_BYTES_KEPT = 1 << 28
_per_thread = threading.local()


@compat.never_compiled
def _orthogonalize(
    matrix: Tensor, options: _core.Options, dtype: torch.dtype, compiled: bool
) -> Tensor:
    matrix = matrix.detach().resolve_neg()
    # Fresh scratch would cost a page fault for every few kilobytes, so a modest amount is kept.
    backends = vars(_per_thread).get("backends") or Backends()
    if backends.choose(options, matrix).name != "native" or compiled:
        if on_host(matrix):  # PyTorch trusts a tensor to fit its storage.
            _core.Tensors([matrix], "data", lambda _: "matrix")
        return programs.orthogonalize(matrix, options, compiled).to(dtype)
    result = torch.empty_like(matrix, dtype=dtype)
    backends.native.prepare_orthogonalize(options, [matrix], [result], [{}]).run()
    _per_thread.backends = backends.native.cpu.scratch_bytes <= _MOST_BYTES_KEPT and backends
    return result


def zeropower_via_newton_schulz(
    matrix: Tensor,
    steps: int = 5,
    eps: float = 1e-7,
    dtype: torch.dtype = torch.bfloat16,
    compiled: bool = False,
    *,
    backend: str = "auto",
    method: str = "quintic",
) -> Tensor:
    """Pushes the singular values of each matrix in the last two axes to about 0.7 to 1.2.

    This is the Newton-Schulz iteration of [Muon](https://kellerjordan.github.io/posts/muon/), by
    Jordan et al. A tall matrix is transposed before it and after it.

        X ← matrix / (‖matrix‖ + eps)
        repeat `steps` times:  R ← XXᵀ,  X ← 3.4445·X + (−4.7750·R + 2.0315·R²)X

    The rational methods take one step X ← (cI + Σ aᵢ(R + gᵢI)⁻¹)X instead. Halley's is from
    [Nakatsukasa, Bai and Gygi](https://doi.org/10.1137/090774999), and Zolotarev's from
    [Nakatsukasa and Freund](https://doi.org/10.1137/140990334).

    Args:
        matrix: A dense, real, nonempty tensor of rank two or more. It is not changed.
        steps: The number of Newton-Schulz steps.
        eps: Added to the Frobenius norm that each matrix is divided by.
        dtype: The type of the result, and the least precision accepted.
        compiled: Run the PyTorch operations as one Inductor graph.
        backend: "auto", "native", "torch" or "plain".
        method: "quintic" for Newton-Schulz, or "halley" or "zolotarev" for one rational step in
            its place. Those are faster on a CPU, give other results, and take no `steps`.

    Returns:
        A tensor of the same shape, outside of autograd.
    """
    if not isinstance(matrix, Tensor):
        raise TypeError(f"matrix is a {type(matrix).__name__}; pass a tensor")
    if fault := storage_fault(matrix):
        raise ValueError(f"matrix {fault}")
    if matrix.is_complex():
        raise ValueError(f"matrix has dtype {matrix.dtype}; pass a real one")
    if matrix.ndim < 2 or not matrix.numel():
        raise ValueError(
            f"matrix has shape {tuple(matrix.shape)}; pass a nonempty one of two or more axes"
        )
    if not isinstance(dtype, torch.dtype) or dtype not in NAMES:
        raise ValueError(
            f"dtype={dtype!r} is invalid: use torch.bfloat16, float16, float32 or float64"
        )
    if compiled and backend == "native":
        raise ValueError("compiled=True compiles PyTorch operations; use backend='auto' or 'torch'")
    settings = {"ns_steps": steps, "ns_eps": eps, "ns_dtype": NAMES[dtype], "ns_backend": backend}
    settings |= {"ns_method": method, "lr_scale": "none", "muon_shape": tuple(matrix.shape)}
    try:
        options = _core.Options(settings | {"algorithm": "muon"})
    except ValueError as error:  # The arguments here are the options without their prefix.
        raise ValueError(str(error).replace("ns_", "")) from None
    result: Tensor = _orthogonalize(matrix, options, dtype, compiled)
    return result
