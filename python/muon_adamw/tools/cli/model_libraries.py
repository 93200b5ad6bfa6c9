"""Builds the models of transformers, timm, diffusers and torchvision without their weights."""

import difflib
import importlib
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_buffer_registration_hook,
    register_module_parameter_registration_hook,
)

_TRAINABLE_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def import_library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ValueError(f"this model needs {error.name}: pip install {error.name}") from error


def torchvision_builder(name: str) -> Callable[..., nn.Module]:
    torchvision = import_library("torchvision")
    names = torchvision.models.list_models()
    if name.lower() not in names:
        close = ", ".join(difflib.get_close_matches(name.lower(), names))
        advice = f"did you mean {close}?" if close else "torchvision.models.list_models() has all"
        raise ValueError(f"torchvision {torchvision.__version__} has no model {name!r}; {advice}")
    builder: Callable[..., nn.Module] = torchvision.models.get_model_builder(name)
    return builder


def torchvision_model(builder: Callable[..., nn.Module]) -> nn.Module:
    """Built on the CPU, where some builders compute, with each weight moved as it is made."""

    def to_meta(module: nn.Module, name: str, tensor: Tensor | None) -> Any:
        if tensor is None or tensor.is_meta:
            return None
        moved = tensor.to("meta")
        return nn.Parameter(moved, tensor.requires_grad) if type(tensor) is nn.Parameter else moved

    # By default, the builders of detection and segmentation models download a backbone's weights.
    options = dict.fromkeys({"weights_backbone"} & inspect.signature(builder).parameters.keys())
    with (
        register_module_parameter_registration_hook(to_meta),
        register_module_buffer_registration_hook(to_meta),
    ):
        return builder(**options)


def diffusers_model(config: dict[str, Any]) -> nn.Module:
    diffusers, name = import_library("diffusers"), config["_class_name"]
    named: Any = getattr(diffusers, str(name), None)
    if diffusers.ModelMixin not in getattr(named, "__mro__", ()):
        raise _not_installed(diffusers, name)
    with torch.device("meta"):
        model: nn.Module = named.from_config(config)
    return model


def _not_installed(library: Any, kind: object) -> ValueError:
    return ValueError(
        f"{library.__name__} {library.__version__} has no model {kind!r}, and audit runs no code "
        f"from a model's repository. Upgrade {library.__name__}, or build the model in a function "
        "of your own and pass package.module:function"
    )


def timm_model(config: dict[str, Any]) -> nn.Module:
    timm, architecture = import_library("timm"), config["architecture"]
    if architecture not in timm.list_models():
        raise _not_installed(timm, architecture)
    options = {"num_classes": config.get("num_classes"), **config.get("model_args", {})}
    with torch.device("meta"):
        model: nn.Module = timm.create_model(architecture, **options)
    return model


def transformers_model(entries: dict[str, Any]) -> nn.Module:
    transformers, model_type = import_library("transformers"), str(entries["model_type"])
    if model_type not in transformers.CONFIG_MAPPING:
        raise _not_installed(transformers, model_type)
    config = transformers.CONFIG_MAPPING[model_type].from_dict(entries)
    # As in from_pretrained, what is made without a type of its own gets the config's.
    dtype, default_dtype = _stored_dtype(entries), torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        with torch.device("meta"):
            model: nn.Module = _model_class(transformers, config)(config)
    finally:
        torch.set_default_dtype(default_dtype)
    _widen_as_loaded(model, dtype)
    return model


def _stored_dtype(entries: dict[str, Any]) -> torch.dtype:
    configs = [entries, entries.get("text_config") or {}]
    name = next((c[key] for c in configs for key in ("dtype", "torch_dtype") if c.get(key)), None)
    dtype = getattr(torch, str(name).removeprefix("torch."), None)
    return dtype if dtype in _TRAINABLE_DTYPES else torch.float32


def _widen_as_loaded(model: nn.Module, dtype: torch.dtype) -> None:
    """transformers loads some modules of a half-precision model in float32."""
    lists = {
        torch.bfloat16: ["_keep_in_fp32_modules_strict"],
        torch.float16: ["_keep_in_fp32_modules_strict", "_keep_in_fp32_modules"],
    }
    kept = [part for each in lists.get(dtype, ()) for part in getattr(model, each, None) or ()]
    for name, parameter in model.named_parameters():
        if any(f".{part}." in f".{name}." for part in kept):
            parameter.data = parameter.data.float()


def _model_class(transformers: Any, config: Any) -> Any:
    """The class that the config names, or else the usual one for its type."""
    for name in config.architectures or ():
        named = getattr(transformers, name, None)
        if isinstance(named, type) and issubclass(named, transformers.PreTrainedModel):
            return named
    for mapping in (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_MAPPING):
        if type(config) in mapping:
            found = mapping[type(config)]
            return found[0] if isinstance(found, tuple) else found
    raise _not_installed(transformers, config.architectures or config.model_type)
