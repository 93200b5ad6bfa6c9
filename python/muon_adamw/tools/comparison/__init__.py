"""A fair comparison of MuonAdamW and AdamW."""

from .api import compare
from .result import Comparison
from .sweep import Grid

__all__ = ["Comparison", "Grid", "compare"]
