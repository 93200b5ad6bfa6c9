"""Enters `AutoMuonAdamW` in timm's list of optimizers."""

from dataclasses import replace

from .auto import AutoMuonAdamW

# timm lowers the case of a name, and reads only what follows its last underscore.
_NAME = "automuonadamw"


def register_with_timm() -> str:
    """Lets `create_optimizer_v2` build `AutoMuonAdamW`. Returns its name there, for `opt`."""
    from timm.optim._optim_factory import default_registry  # timm has no public way to register.

    if _NAME not in default_registry.list_optimizers():
        adamw = default_registry.get_optimizer_info("adamw")
        description = "AdamW with Muon on the hidden matrices, at AdamW's settings"
        default_registry.register(
            replace(adamw, name=_NAME, opt_class=AutoMuonAdamW, description=description)
        )
    return _NAME
