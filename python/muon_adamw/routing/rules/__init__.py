"""The registry of routing rules, filled with ours. No other library is imported for it."""

from . import (
    any_package,
    diffusers,
    stable_baselines3,
    timm,
    torch_geometric,
    torch_nn,
    torchvision,
    transformers,
)
from .registry import ONE_LAYER, Layout, register_library, register_rule, rules_for

__all__ = ["ONE_LAYER", "Layout", "register_rule", "rules_for"]

register_library("*", any_package.RULES)
register_library("torch", torch_nn.RULES)
register_library("transformers", transformers.RULES)
register_library("timm", timm.RULES)
register_library("torchvision", torchvision.RULES)
register_library("diffusers", diffusers.RULES)
register_library("torch_geometric", torch_geometric.RULES)
register_library("stable_baselines3", stable_baselines3.RULES)
