"""The hybrid Muon + AdamW optimizer for PyTorch."""

import importlib
import importlib.util
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._core import __version__ as __version__
    from .distributed.agreement import RankMismatchError as RankMismatchError
    from .newton_schulz import zeropower_via_newton_schulz as zeropower_via_newton_schulz
    from .optimizer import AutoMuonAdamW as AutoMuonAdamW
    from .optimizer import GroupReport as GroupReport
    from .optimizer import MuonAdamW as MuonAdamW
    from .optimizer import Report as Report
    from .optimizer import StaleOptimizerError as StaleOptimizerError
    from .optimizer.timm_registry import register_with_timm as register_with_timm
    from .qk_clip import QKClip as QKClip
    from .qk_clip import QKLayout as QKLayout
    from .qk_clip import record_logits as record_logits
    from .routing import Layout as Layout
    from .routing import Route as Route
    from .routing import Routing as Routing
    from .routing import RoutingError as RoutingError
    from .routing import audit as audit
    from .routing import register_rule as register_rule
    from .routing import route as route
    from .step import IncompleteStepError as IncompleteStepError
    from .step import NonFiniteGradientError as NonFiniteGradientError
    from .tools.comparison import Comparison as Comparison
    from .tools.comparison import Grid as Grid
    from .tools.comparison import compare as compare
else:
    # Each name is imported on first use, so that `muon-adamw --help` does not wait for PyTorch.
    _EXPORTS = {
        "_core": ["__version__"],
        "distributed.agreement": ["RankMismatchError"],
        "newton_schulz": ["zeropower_via_newton_schulz"],
        "optimizer": ["AutoMuonAdamW", "GroupReport", "MuonAdamW", "Report", "StaleOptimizerError"],
        "optimizer.timm_registry": ["register_with_timm"],
        "qk_clip": ["QKClip", "QKLayout", "record_logits"],
        "routing": [
            *("Layout", "Route", "Routing", "RoutingError"),
            *("audit", "register_rule", "route"),
        ],
        "step": ["IncompleteStepError", "NonFiniteGradientError"],
        "tools.comparison": ["Comparison", "Grid", "compare"],
    }
    _MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names}
    __all__ = list(_MODULE_OF)

    def __getattr__(name: str) -> object:
        if name in _MODULE_OF:
            module = importlib.import_module(f".{_MODULE_OF[name]}", __name__)
            return globals().setdefault(name, getattr(module, name))
        is_plain = name.isidentifier() and not name.startswith("__")
        if is_plain and importlib.util.find_spec(f".{name}", __name__):
            return importlib.import_module(f".{name}", __name__)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
