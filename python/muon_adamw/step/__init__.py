"""One step, for one process or many: resolve, validate, reserve, agree, write."""

from .nonfinite import NonFiniteGradientError
from .pipeline import IncompleteStepError, Pipeline

__all__ = ["IncompleteStepError", "NonFiniteGradientError", "Pipeline"]
