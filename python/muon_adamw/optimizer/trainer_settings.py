"""The settings that transformers' `Trainer` gives its own AdamW, but no other optimizer."""

from typing import Any

from .. import compat


def settings_from_trainer(cls: type) -> dict[str, Any]:
    """If a `Trainer` is building this class, its arguments for what the user left open.

    Otherwise `optimizer_cls_and_kwargs=(cls, {})` would ignore `learning_rate`, and train at a
    default that is twenty times Trainer's.
    """
    trainer = compat.calling_trainer()
    chosen, given = getattr(trainer, "optimizer_cls_and_kwargs", None) or (None, {})
    if chosen is not cls or trainer.optimizer is not None:
        return {}
    arguments = trainer.args
    settings = {
        "lr": arguments.learning_rate,
        "betas": (arguments.adam_beta1, arguments.adam_beta2),
        "eps": arguments.adam_epsilon,
    }
    return {name: value for name, value in settings.items() if name not in given}
