"""The types of the group options, for editors and type checkers. Their defaults are in Rust."""

from collections.abc import Sequence
from typing import Literal, TypedDict

import torch


class GroupOptions(TypedDict, total=False):
    weight_decay: float
    maximize: bool
    capturable: bool
    master_weights: bool | Literal["remainder", "stochastic", "auto"]
    state_dtype: torch.dtype | Literal["auto"] | None
    momentum: float | None
    nesterov: bool
    lr_scale: Literal["match_rms_adamw", "graft_adamw", "original", "spectral", "none"] | float
    normuon_beta2: float | None
    cautious_decay: bool
    muon_shape: Sequence[int] | None
    muon_split_sizes: Sequence[int] | None
    muon_interleaved: bool
    muon_transposed: bool
    ns_method: Literal["quintic", "halley", "zolotarev"]
    ns_steps: int
    ns_eps: float
    ns_dtype: torch.dtype
    ns_coefficients: str | Sequence[float] | Sequence[Sequence[float]]
    ns_backend: Literal["auto", "native", "torch", "plain"]
    ns_compile: bool
    ns_batched: bool
    ns_batch_size: int | None
    ns_batch_max_bytes: int | None
    betas: tuple[float, float]
    eps: float
    amsgrad: bool
