"""The hybrid Muon + AdamW optimizer for PyTorch."""

from typing import TYPE_CHECKING

from ._core import __version__
from .distributed.agreement import RankMismatchError
from .newton_schulz import zeropower_via_newton_schulz
from .optimizer import AutoMuonAdamW, GroupReport, MuonAdamW, Report, StaleOptimizerError
from .optimizer.timm_registry import register_with_timm
from .qk_clip import QKClip, QKLayout, record_logits
from .routing import Layout, Route, Routing, RoutingError, audit, register_rule, route
from .step import IncompleteStepError, NonFiniteGradientError

if TYPE_CHECKING:
    from .tools.comparison import Comparison, Grid, compare
else:

    def __getattr__(name: str) -> object:
        """Imports `compare` on first use, so that a training job loads neither it nor rich."""
        if name not in ("Comparison", "Grid", "compare"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from .tools import comparison

        return getattr(comparison, name)


__all__ = [
    "AutoMuonAdamW",
    "Comparison",
    "Grid",
    "GroupReport",
    "IncompleteStepError",
    "Layout",
    "MuonAdamW",
    "NonFiniteGradientError",
    "QKClip",
    "QKLayout",
    "RankMismatchError",
    "Report",
    "Route",
    "Routing",
    "RoutingError",
    "StaleOptimizerError",
    "__version__",
    "audit",
    "compare",
    "record_logits",
    "register_rule",
    "register_with_timm",
    "route",
    "zeropower_via_newton_schulz",
]
