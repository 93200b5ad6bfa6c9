"""Builds a model on the meta device: all its shapes, and none of its weights."""

import importlib
import json
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .loader import load_function

_LARGEST_CONFIG = 1 << 26
_TRAINABLE_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
# Entries that would have a library fetch kernels or weights. None of them changes a shape.
_FETCHING = (
    *("attn_implementation", "experts_implementation", "auto_map"),
    *("pretrained", "use_pretrained_backbone", "checkpoint_path"),
)


def build_skeleton(target: str) -> nn.Module:
    """The model for a Hugging Face name, a folder, a config.json or `package.module:function`."""
    path = Path(target).expanduser()
    if path.exists():
        return _from_config(path / "config.json" if path.is_dir() else path)
    if target.endswith(".json") or path.is_absolute() or target.startswith((".", "~")):
        raise ValueError(f"{target}: no such file or folder")
    if ":" not in target:
        return _from_config(_download_config(target))
    function = load_function(target)
    try:
        with torch.device("meta"):
            model = function()
    except NotImplementedError as error:
        raise ValueError(
            f"{target} needs real values, but audit builds on the meta device. Leave out .to(), "
            "loading and the like, or print muon_adamw.route(model) in your own script"
        ) from error
    if not isinstance(model, nn.Module):
        raise ValueError(f"{target} returned a {type(model).__name__}, not a torch.nn.Module")
    return model


def _library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ValueError(f"this model needs {error.name}: pip install {error.name}") from error


def _download_config(name: str) -> Path:
    hub = _library("huggingface_hub")
    try:
        return Path(hub.hf_hub_download(name, "config.json"))
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise ValueError(
            f"{name} is not a file or folder, and Hugging Face gave no config.json for it: {cause}"
        ) from error


def _from_config(path: Path) -> nn.Module:
    if path.stat().st_size > _LARGEST_CONFIG:
        raise ValueError(f"{path} is too large for a config.json; name the model's folder instead")
    try:
        config = json.loads(path.read_bytes(), object_hook=_clean)
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(config, dict) or not config.keys() & {"model_type", "architecture"}:
        raise ValueError(f"{path} is not a model's config.json: it has no 'model_type'")
    return _transformers_model(config) if "model_type" in config else _timm_model(config)


def _clean(entries: dict[str, Any]) -> Any:
    if entries.keys() == {"__float__"}:  # How transformers writes infinity.
        return float(entries["__float__"])
    return {key: value for key, value in entries.items() if key.lstrip("_") not in _FETCHING}


def _not_installed(library: Any, kind: object) -> ValueError:
    return ValueError(
        f"{library.__name__} {library.__version__} has no model {kind!r}, and audit runs no code "
        f"from a model's repository. Upgrade {library.__name__}, or build the model in a function "
        "of your own and pass package.module:function"
    )


def _timm_model(config: dict[str, Any]) -> nn.Module:
    timm, architecture = _library("timm"), config["architecture"]
    if architecture not in timm.list_models():
        raise _not_installed(timm, architecture)
    options = {"num_classes": config.get("num_classes"), **config.get("model_args", {})}
    with torch.device("meta"):
        model: nn.Module = timm.create_model(architecture, **options)
    return model


def _transformers_model(entries: dict[str, Any]) -> nn.Module:
    transformers, model_type = _library("transformers"), str(entries["model_type"])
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
