"""Finds the layers at the two ends of a model: those on raw input, and the output heads."""

from torch import nn

from .dataflow import Findings, apply_findings
from .guesses import guess_roles
from .layers import MOST_RAW_CHANNELS, Layer
from .tree import Node, Tree

_GETTERS = {
    "get_input_embeddings": "input",
    "get_output_embeddings": "head",
    "get_classifier": "head",
}


def mark_boundaries(tree: Tree, layers: list[Layer], findings: Findings) -> None:
    """Give input layers and heads their roles, from the surest evidence to the least sure."""
    tables = [
        use.parameter
        for use in tree.uses
        if use.node.role == "embedding" and use.attribute == "weight" and use.parameter.ndim == 2
    ]
    widths = {table.shape[1] for table in tables}
    # Models from transformers and timm, which can be asked about their own ends.
    library_types = set(filter(_getters, {type(node.module) for node in tree.nodes}))
    models = [node for node in tree.nodes if type(node.module) in library_types]
    inside: dict[Node, list[Layer]] = {model: [] for model in models}
    own = [layer for layer in layers if not _file_under_models(layer, inside)] if models else layers

    tied = set(map(id, tables))
    for layer in layers:
        if id(layer.weight.parameter) in tied:
            layer.node.role = layer.node.role or "head"
    for model in models:
        _ask_getters(tree, model)
    if findings:
        apply_findings(tree, layers, findings)
    for model in reversed(models):
        _mark_first_convolution(model, inside[model])
        _mark_heads_outside_body(tree, model, inside[model], widths)
    _mark_first_convolution(tree.root, layers)
    _mark_other_stems(layers)
    linears = [layer for layer in own if not layer.is_convolution]
    _mark_vocabulary_heads(linears, {table.shape[0] for table in tables} - widths, widths)
    guess_roles(tree, layers, set(models), widths)


def _file_under_models(layer: Layer, inside: dict[Node, list[Layer]]) -> bool:
    """Add a layer to the list of each library model that holds it, and say whether any does."""
    holders = [node for node in layer.node.lineage() if node in inside]
    for model in holders:
        inside[model].append(layer)
    return bool(holders)


def _getters(cls: type) -> list[str]:
    return [getter for getter in _GETTERS if hasattr(cls, getter)]


def _ask_getters(tree: Tree, model: Node) -> None:
    for getter in _getters(type(model.module)):
        try:
            found = getattr(model.module, getter)()
        except (NotImplementedError, AttributeError):  # Vision and speech models have none.
            continue
        for module in found if isinstance(found, tuple | list) else (found,):
            for node in tree.nodes_of.get(id(module), ()):
                node.role = node.role or _GETTERS[getter]


def _mark_first_convolution(model: Node, layers: list[Layer]) -> None:
    first = next((layer for layer in layers if layer.is_convolution), None)
    if first is None or first.node.inherited_role() is not None:
        return
    nodes = (use.node for _, use in model.named_uses())
    leading = next(node for node in nodes if node.role == "embedding" or node.layouts)
    # One that narrows to a few channels may as well be a head that was declared first.
    may_be_head = first.is_narrow and not isinstance(model.module, nn.Sequential)
    if first.inputs <= MOST_RAW_CHANNELS or (leading is first.node and not may_be_head):
        first.node.role = "input"


def _mark_other_stems(layers: list[Layer]) -> None:
    """A second network, such as a discriminator, has a first convolution of its own."""
    previous = None
    for layer in layers:
        is_raw = layer.is_convolution and layer.inputs <= MOST_RAW_CHANNELS < layer.outputs
        if is_raw and previous and layer.is_open and not layer.is_depthwise:
            # Within one module, so few channels are a bottleneck between two of its layers.
            is_bottleneck = previous.outputs == layer.inputs and (
                previous.node.parent is layer.node.parent
            )
            if not is_bottleneck:
                layer.node.role = "input"
        previous = layer


def _mark_heads_outside_body(
    tree: Tree, model: Node, layers: list[Layer], widths: set[int]
) -> None:
    """Each branch after `base_model` ends in a head, unless it only transforms the features."""
    body = tree.nodes_of.get(id(getattr(model.module, "base_model", None)), [model])[0]
    branches = list(model.children.values())
    if body not in branches:
        return
    ends = {
        branch: layer
        for layer in layers
        for branch in layer.node.lineage()
        if branch.parent is model and branch is not body
        if not _getters(type(branch.module))
    }
    has_head = any(layer.node.inherited_role() == "head" for layer in layers)
    for branch, end in ends.items():
        follows_body = branches.index(branch) > branches.index(body)
        is_only_candidate = not has_head and branch is next(reversed(ends))
        gives_features = end.outputs == end.inputs or end.outputs in widths
        if end.is_open and (is_only_candidate or (follows_body and not gives_features)):
            end.assign("head")


def _mark_vocabulary_heads(linears: list[Layer], vocabularies: set[int], widths: set[int]) -> None:
    """A hidden size can equal a vocabulary by chance, so the layer must also look like an end."""
    later_inputs: dict[Node | None, set[int]] = {}
    next_inputs = None
    for layer in reversed(linears):
        siblings_read = later_inputs.setdefault(layer.node.parent, set())
        is_read = layer.outputs == next_inputs or layer.outputs in siblings_read
        if layer.outputs in vocabularies and not is_read and layer.is_open:
            ends_its_block = not siblings_read and layer.inputs in widths
            if ends_its_block or not layer.node.is_in_block((nn.ModuleList, nn.Sequential)):
                layer.assign("head")
        siblings_read.add(layer.inputs)
        next_inputs = layer.inputs
