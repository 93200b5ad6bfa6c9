"""The optimizers, and what they do between steps: building, rerouting, reports and checkpoints."""

from .auto import AutoMuonAdamW
from .muon_adamw import MuonAdamW
from .report import GroupReport, Report
from .stale_parameters import StaleOptimizerError

__all__ = ["AutoMuonAdamW", "GroupReport", "MuonAdamW", "Report", "StaleOptimizerError"]
