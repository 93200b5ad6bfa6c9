"""Rules for kinds of module that every library, and many a user, writes anew."""

from collections.abc import Callable, Sized
from typing import Any

from torch import nn

from ...compat import own_parameters, submodules
from .registry import Entries, Layout, Rule

_HEAD_SIZES = ("head_dim", "attention_head_size", "head_size", "key_value_proj_dim", "dim_head")
_PROJECTIONS = (
    *("q_proj", "k_proj", "v_proj", "query", "key", "value", "q", "k", "v", "wq", "wk", "wv"),
    *("q_lin", "k_lin", "v_lin", "query_proj", "key_proj", "value_proj", "to_q", "to_k", "to_v"),
)


def head_dim(module: Any, projection: str) -> int | None:
    """The head size that an attention module states, if it divides the projection's rows."""
    rows = getattr(getattr(module, projection, None), "out_features", None)
    for attribute in _HEAD_SIZES:
        size = getattr(module, attribute, None)
        if isinstance(size, int) and isinstance(rows, int) and size > 0 and rows % size == 0:
            return size
    return None


def last_layers(*names: str) -> Callable[[Any], Entries]:
    """Each named member is a head, or a `Sequential` whose last layer is."""

    def entries(module: Any) -> Entries:
        members = ((name, submodules(module).get(name) if name else module) for name in names)
        return {_last_layer(name, member): "head" for name, member in members if member is not None}

    return entries


def _last_layer(name: str, module: nn.Module) -> str:
    if not isinstance(module, nn.Sequential):
        return name
    for key, child in reversed(submodules(module).items()):
        if child is not None and any(parameter.ndim > 1 for parameter in child.parameters()):
            return _last_layer(f"{name}.{key}".lstrip("."), child)
    return name


def _heads(module: Any) -> Entries:
    sizes = {name: head_dim(module, name) for name in _PROJECTIONS if name in submodules(module)}
    return {name: Layout(head_dim=size) for name, size in sizes.items() if size}


def _gains(module: Any) -> Entries:
    # Adaptive norms and "LinearWithNorm" layers hold real matrices, under other names or types.
    is_layer = hasattr(module, "in_features") or hasattr(module, "in_channels")
    return {} if is_layer else dict.fromkeys(("weight", "gamma", "scale"), "gain")


def _any_module(module: Any) -> Entries:
    # The log of a state-space layer's rates, which the authors of Mamba keep from decay.
    rates = {"A_log": "gain"} if "A_log" in own_parameters(module) else {}
    return {**rates, **_linear_router(module)} if "experts" in submodules(module) else rates


def _linear_router(module: Any) -> Entries:
    """A plain linear layer beside `experts` that gives one score for each of them."""
    experts = submodules(module)["experts"]
    count = len(experts) if isinstance(experts, Sized) else getattr(experts, "num_experts", -1)
    return {
        name: "router"
        for name, child in submodules(module).items()
        if getattr(child, "out_features", None) == count
    }


RULES: dict[str, Rule] = {
    "Module": _any_module,
    "*Attention *Attn": _heads,
    "*Norm *Norm[123]d *NormGated": _gains,
    "*Router *TopKGate *TopKGating *MoEGate *MoeGate": {"": "router"},
    "*PatchEmbed *PatchEmbedding *PatchEmbeddings *PatchEmbedder": {"": "input"},
}
