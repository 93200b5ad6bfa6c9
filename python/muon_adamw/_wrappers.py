"""Sees through the wrappers that training frameworks put around an optimizer."""

from torch.optim import Optimizer


def unwrap_optimizer(optimizer: Optimizer) -> Optimizer:
    """The optimizer inside Accelerate's or Lightning's wrapper, or else the one given."""
    inner = getattr(optimizer, "optimizer", None)
    # Not any wrapper: others, such as Lookahead, have state of their own.
    packages = {kind.__module__.partition(".")[0] for kind in type(optimizer).__mro__}
    wraps = not packages.isdisjoint(("accelerate", "lightning", "pytorch_lightning"))
    return unwrap_optimizer(inner) if wraps and isinstance(inner, Optimizer) else optimizer
