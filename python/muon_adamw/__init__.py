"""The hybrid Muon + AdamW optimizer for PyTorch."""

from ._core import __version__
from ._nonfinite import NonFiniteGradientError
from .comparison import Comparison, Grid, compare
from .distributed.agreement import RankMismatchError
from .newton_schulz import zeropower_via_newton_schulz
from .optimizer import MuonAdamW
from .qk_clip import QKClip, QKLayout, record_logits
from .report import GroupReport, Report
from .routing import Layout, Route, Routing, RoutingError, audit, register_rule, route

__all__ = [
    "Comparison",
    "Grid",
    "GroupReport",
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
    "__version__",
    "audit",
    "compare",
    "record_logits",
    "register_rule",
    "route",
    "zeropower_via_newton_schulz",
]
