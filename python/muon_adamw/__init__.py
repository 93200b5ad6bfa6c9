"""The hybrid Muon + AdamW optimizer for PyTorch."""

from ._core import __version__
from ._nonfinite import NonFiniteGradientError
from .newton_schulz import zeropower_via_newton_schulz
from .optimizer import MuonAdamW
from .report import GroupReport, Report
from .routing import Layout, Route, Routing, RoutingError, audit, register_rule, route

__all__ = [
    "GroupReport",
    "Layout",
    "MuonAdamW",
    "NonFiniteGradientError",
    "Report",
    "Route",
    "Routing",
    "RoutingError",
    "__version__",
    "audit",
    "register_rule",
    "route",
    "zeropower_via_newton_schulz",
]
