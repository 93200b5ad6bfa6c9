"""The optimizers. To enter another, add it to `CONTESTANTS`."""

from dataclasses import dataclass, field
from functools import partial
from pkgutil import resolve_name
from typing import Any

import torch

from .bfloat16 import on_bfloat16_weights
from .fingerprints import library_fingerprint, task_fingerprint
from .task import OptimizerClass


@dataclass(frozen=True)
class Contestant:
    """A class, by its import path, and any options that it gets besides the task's."""

    path: str
    options: dict[str, Any] = field(default_factory=dict)
    bfloat16: bool = False
    """Whether it gets the weights and gradients of a bfloat16 model."""

    @property
    def optimizer_class(self) -> OptimizerClass:
        plain = partial(resolve_name(self.path), **self.options)
        return partial(on_bfloat16_weights, plain) if self.bfloat16 else plain

    @property
    def fingerprint(self) -> str:
        # PyTorch's version is a part of every task's fingerprint.
        code = "" if self.path.startswith("torch.") else library_fingerprint()
        if self.bfloat16:
            code += " " + task_fingerprint(on_bfloat16_weights.__module__, ())
        return f"{self.path} {sorted(self.options.items())} {code}".strip()


def _auto(bfloat16: bool = False, **options: Any) -> Contestant:
    return Contestant("muon_adamw:AutoMuonAdamW", options, bfloat16)


BASELINE = "AdamW"
DEFAULT = "AutoMuonAdamW"
CONTESTANTS = {
    BASELINE: Contestant("torch.optim:AdamW"),
    DEFAULT: _auto(),
    "quintic": _auto(ns_method="quintic"),
    "halley": _auto(ns_method="halley"),
    "zolotarev": _auto(ns_method="zolotarev"),
    "fixed-scale": _auto(lr_scale="match_rms_adamw"),
    "bfloat16-AdamW": Contestant("torch.optim:AdamW", bfloat16=True),
    "bfloat16-default": _auto(bfloat16=True),
    "bfloat16-smallest": _auto(bfloat16=True, state_dtype=torch.int8, master_weights="stochastic"),
}
