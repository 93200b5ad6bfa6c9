"""The optimizers. To enter another, add it to `CONTESTANTS`."""

from dataclasses import dataclass, field
from functools import partial
from pkgutil import resolve_name
from typing import Any

from .fingerprints import library_fingerprint
from .task import OptimizerClass


@dataclass(frozen=True)
class Contestant:
    """A class, by its import path, and any options that it gets besides the task's."""

    path: str
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def optimizer_class(self) -> OptimizerClass:
        return partial(resolve_name(self.path), **self.options)

    @property
    def fingerprint(self) -> str:
        # PyTorch's version is a part of every task's fingerprint.
        code = "" if self.path.startswith("torch.") else library_fingerprint()
        return f"{self.path} {sorted(self.options.items())} {code}".strip()


BASELINE = "AdamW"
DEFAULT = "AutoMuonAdamW"
CONTESTANTS = {
    BASELINE: Contestant("torch.optim:AdamW"),
    DEFAULT: Contestant("muon_adamw:AutoMuonAdamW"),
    "fixed-scale": Contestant("muon_adamw:AutoMuonAdamW", {"lr_scale": "match_rms_adamw"}),
}
