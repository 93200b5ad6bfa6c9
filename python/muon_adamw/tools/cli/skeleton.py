"""Finds the model that a user names, and builds all its shapes and none of its weights."""

import json
import sys
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from torch import nn

from . import model_libraries
from .errors import printable
from .loader import load_function

_LARGEST_CONFIG = 1 << 26
_CONFIG, _PIPELINE_INDEX = "config.json", "model_index.json"
# The entry that tells each library's config.json from the others'.
_BUILDERS = {
    "model_type": model_libraries.transformers_model,
    "_class_name": model_libraries.diffusers_model,
    "architecture": model_libraries.timm_model,
}
# The part of a diffusers pipeline that is usually trained.
_DENOISERS = ("transformer", "unet", "prior")
# Entries that would have a library fetch kernels or weights. None of them changes a shape.
_FETCHING = (
    *("attn_implementation", "experts_implementation", "auto_map"),
    *("pretrained", "use_pretrained_backbone", "checkpoint_path"),
)


def build_skeleton(target: str, subfolder: str | None = None) -> nn.Module:
    """The model for a Hugging Face name, a folder, a config.json, or a `module:name`."""
    path = Path(target).expanduser()
    is_local = path.exists()
    if not is_local and (target.endswith(".json") or path.is_absolute() or target[:1] in ".~"):
        raise ValueError(f"{target}: no such file or folder")
    if not is_local and ":" in target:
        if subfolder:
            raise ValueError(f"--subfolder is for a folder or a Hugging Face name, not {target}")
        return _from_function(target)

    def find(part: str) -> Path:
        if not is_local:
            return _download_config(target, part)
        if path.is_dir():
            return _config_in(path / part)
        return _config_in(path.parent / part) if part else path

    config = _read_config(file := find(subfolder or ""))
    if components := _pipeline_components(config):
        denoiser = _choose_denoiser(target, components)
        config = _read_config(file := find(str(PurePosixPath(subfolder or "", denoiser))))
    for key, build in _BUILDERS.items():
        if key in config:
            try:
                return build(config)
            except (TypeError, LookupError, ArithmeticError, RuntimeError) as error:
                cause = str(error).partition("\n")[0]
                raise ValueError(f"cannot build what {file} describes: {cause}") from error
    raise ValueError(
        f"{file} is not a model's config.json: it has no 'model_type' (transformers), "
        "'_class_name' (diffusers) or 'architecture' (timm)"
    )


def _from_function(target: str) -> nn.Module:
    module, _, name = target.partition(":")
    if module == "torchvision" and "." not in name:
        return model_libraries.torchvision_model(model_libraries.torchvision_builder(name))
    function = load_function(target)
    if str(getattr(function, "__module__", "")).startswith("torchvision.models."):
        return model_libraries.torchvision_model(function)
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


def _config_in(folder: Path) -> Path:
    index = folder / _PIPELINE_INDEX
    return index if index.exists() else folder / _CONFIG


def _download_config(name: str, subfolder: str) -> Path:
    hub = model_libraries.import_library("huggingface_hub")
    failures = []
    for file in (_CONFIG, _PIPELINE_INDEX):
        try:
            return Path(hub.hf_hub_download(name, file, subfolder=subfolder or None))
        except (OSError, ValueError, hub.errors.EntryNotFoundError) as error:
            failures.append(error)
    cause = str(failures[0]).strip().partition("\n")[0]
    hint = "" if "/" in name else f" (for a model of torchvision, write torchvision:{name})"
    raise ValueError(
        f"{name} is not a file or folder, and Hugging Face gave no "
        f"{PurePosixPath(subfolder, _CONFIG)} for it: {cause}{hint}"
    ) from failures[0]


def _read_config(path: Path) -> dict[str, Any]:
    if path.stat().st_size > _LARGEST_CONFIG:
        raise ValueError(f"{path} is too large for a config.json; name the model's folder instead")
    try:
        config = json.loads(path.read_bytes(), object_hook=_clean)
    except (ValueError, RecursionError) as error:
        advice = "; name the model's config.json or folder, or a function as module:function"
        advice *= path.suffix.lower() != ".json"
        raise ValueError(f"{path} is not valid JSON: {error}{advice}") from error
    return config if isinstance(config, dict) else {}


def _clean(entries: dict[str, Any]) -> Any:
    if entries.keys() == {"__float__"}:  # How transformers writes infinity.
        return float(entries["__float__"])
    return {key: value for key, value in entries.items() if key.lstrip("_") not in _FETCHING}


def _pipeline_components(config: dict[str, Any]) -> list[str]:
    """The index of a diffusers pipeline gives each component as [library, class]."""
    if "Pipeline" not in str(config.get("_class_name")):
        return []
    pairs = {name: v for name, v in config.items() if isinstance(v, list) and len(v) == 2}
    return [name for name, pair in pairs.items() if None not in pair and name[:1] != "_"]


def _choose_denoiser(target: str, components: list[str]) -> str:
    advice = f"{target} is a pipeline of {', '.join(components)}; --subfolder chooses one"
    denoiser = next((name for name in _DENOISERS if name in components), None)
    if denoiser is None:
        raise ValueError(advice)
    print(printable(f"{advice}. This is its {denoiser}."), file=sys.stderr)
    return denoiser
