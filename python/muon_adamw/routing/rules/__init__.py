"""The registry of routing rules, filled with ours. No other library is imported for it."""

from . import any_package, timm, torch_nn, transformers
from .registry import Layout, register_library, register_rule, rules_for

__all__ = ["Layout", "register_rule", "rules_for"]

register_library("*", any_package.RULES)
register_library("torch", torch_nn.RULES)
register_library("transformers", transformers.RULES)
register_library("timm", timm.RULES)
