"""The hybrid Muon + AdamW optimizer for PyTorch."""

from ._core import __version__
from ._nonfinite import NonFiniteGradientError
from .newton_schulz import zeropower_via_newton_schulz
from .optimizer import MuonAdamW
from .report import GroupReport, Report

__all__ = [
    "GroupReport",
    "MuonAdamW",
    "NonFiniteGradientError",
    "Report",
    "__version__",
    "zeropower_via_newton_schulz",
]
