"""A fair contest between MuonAdamW and AdamW."""

from muon_adamw.comparison.entry import compare
from muon_adamw.comparison.result import Comparison
from muon_adamw.comparison.sweep import Grid

__all__ = ["Comparison", "Grid", "compare"]
