"""A fair comparison of MuonAdamW and AdamW."""

from muon_adamw.comparison.api import compare
from muon_adamw.comparison.result import Comparison
from muon_adamw.comparison.sweep import Grid

__all__ = ["Comparison", "Grid", "compare"]
