"""Finds a model's attention layers, and refuses the ones that cannot be clipped."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..routing.tree import Node, read_tree
from . import torch_attention, transformers_layouts
from .layout import QKLayout, output_axes, outputs
from .recording import Recording, recording_of
from .transformers_attention import uses_attention_functions

Describe = Callable[[Any], QKLayout]
Layouts = Mapping[type[nn.Module], Describe | None]

_HOW_TO_DESCRIBE = (
    "To describe a layer yourself, pass layouts={{{kind}: lambda layer: QKLayout...}} and, unless "
    "it uses transformers' attention functions, call record_logits in its forward. To leave it "
    "unclipped, pass layouts={{{kind}: None}}."
)


def find_layers(model: nn.Module, layouts: Layouts) -> dict[nn.Module, Recording]:
    """A fresh recording for each attention layer. The model is left as it is."""
    _check_layouts(model, layouts)
    layers: dict[nn.Module, Recording] = {}
    claimed: dict[Tensor, Tensor] = {}
    with read_tree(model) as tree:
        found = _attention_modules(tree.root, "", layouts)
    for name, module, describe in found:
        if module in layers or (describe is None and isinstance(module, tuple(layouts))):
            continue
        try:
            layers[module] = Recording(name, _layout(module, describe, claimed))
        except ValueError as fault:
            # A frozen layer, such as a vision tower's, has nothing to clip.
            if any(parameter.requires_grad for parameter in module.parameters()):
                kind = type(module).__name__
                raise ValueError(
                    f"QKClip cannot clip {name!r} ({kind}): {fault}. "
                    + _HOW_TO_DESCRIBE.format(kind=kind)
                ) from None
    if not any(recording.layout.trainable() for recording in layers.values()):
        raise ValueError(
            f"QKClip found no attention layer with trainable query and key weights in this "
            f"{type(model).__name__}. " + _HOW_TO_DESCRIBE.format(kind="YourAttention")
        )
    for module, recording in layers.items():
        if recording_of(module):
            raise ValueError(f"another QKClip watches {recording.name!r}; call its remove() first")
    return layers


def _attention_modules(
    node: Node, name: str, layouts: Layouts
) -> list[tuple[str, nn.Module, Describe | None]]:
    """The attention layers at or under a node, each with the way to describe it, if any."""
    module = node.module
    for kind in type(module).__mro__:
        if kind in layouts:
            return [(name, module, layouts[kind])]
    if isinstance(module, nn.MultiheadAttention):
        return [(name, module, torch_attention.layout_of)]
    if uses_attention_functions(module):
        return [(name, module, transformers_layouts.layout_of)]
    inside = [
        layer
        for key, child in node.children.items()
        for layer in _attention_modules(child, f"{name}.{key}" if name else key, layouts)
    ]
    # The name only ever leads to a refusal, so that no layer goes unclipped in silence.
    is_unknown = not inside and type(module).__name__.endswith("Attention")
    return [(name, module, None)] if is_unknown else inside


def _check_layouts(model: nn.Module, layouts: Layouts) -> None:
    for kind, describe in layouts.items():
        if not isinstance(kind, type) or not (describe is None or callable(describe)):
            raise TypeError(
                "layouts maps a module class to a function that returns a QKLayout, or to None; "
                f"got a {type(kind).__name__} mapped to a {type(describe).__name__}"
            )
        if not any(isinstance(module, kind) for module in model.modules()):
            raise ValueError(f"layouts names {kind.__name__}, but the model has no such module")


def _upgrade_advice(module: nn.Module) -> str:
    if not type(module).__module__.startswith("transformers."):
        return ""
    from transformers import __version__ as version

    advice = f" in transformers {version}; BERT and many others can be clipped from 5.0 on"
    return advice if version.startswith("4.") else ""


def _layout(
    module: nn.Module, describe: Describe | None, claimed: dict[Tensor, Tensor]
) -> QKLayout:
    """The module's layout, checked. `claimed` counts the uses of each weight's outputs."""
    if describe is None:
        raise ValueError("it computes attention in its own way" + _upgrade_advice(module))
    layout = describe(module)
    if not isinstance(layout, QKLayout):
        raise TypeError(f"layouts must return a QKLayout, not a {type(layout).__name__}")
    if len({parameter.requires_grad for parameter in layout.parameters()}) > 1:
        raise ValueError("some of its query and key weights are frozen, and clipping changes all")
    for rows in layout.rows:
        count = outputs(rows.projection)
        indices = rows.indices(layout.heads).flatten()
        if ((indices < 0) | (indices >= count)).any():
            raise ValueError(f"its layout reaches outside a projection of {count} outputs")
        weight, _ = output_axes(rows.projection)[0]
        claimed[weight] = torch.bincount(indices, minlength=count) + claimed.get(weight, 0)
        if claimed[weight].max() > 1:
            raise ValueError("its query or key rows are shared, and would be rescaled twice")
    return layout
