"""Moves a run over from other optimizers."""

from .adopt import Adoption, adopt_state

__all__ = ["Adoption", "adopt_state"]
