"""`MuonAdamW`, and what it does between steps: building, rerouting, reports and checkpoints."""

from .muon_adamw import MuonAdamW
from .report import GroupReport, Report
from .stale_parameters import StaleOptimizerError

__all__ = ["GroupReport", "MuonAdamW", "Report", "StaleOptimizerError"]
