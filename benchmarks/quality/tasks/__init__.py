"""The tasks. Each is the `TASK` of the module of its name, which is imported only when needed."""

from importlib import import_module

from ..task import Task

NAMES = (
    "gpt",
    "gpt_long",
    "lstm",
    "mixture_of_experts",
    "encoder_decoder",
    "cnn",
    "vit",
    "denoiser",
    "autoencoder",
    "tabular",
    "ppo",
    "text_classifier",
    "text_classifier_lora",
    "image_classifier",
    "language_model",
    "language_model_lora",
)
ON_REQUEST = ("gpt_wide",)


def load(name: str) -> Task:
    return import_module(f"{__name__}.{name}").TASK
