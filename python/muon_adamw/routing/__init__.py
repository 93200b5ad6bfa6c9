"""Which parameters go to Muon and which to AdamW. Python describes modules; the core decides."""

from .._core import Route, RoutingError
from .auditing import audit
from .result import Routing, route
from .rules import Layout, register_rule

__all__ = ["Layout", "Route", "Routing", "RoutingError", "audit", "register_rule", "route"]
