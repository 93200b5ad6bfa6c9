"""Finds the layers at the two ends of a model: those on raw input, and the output heads."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

from .tree import Node, Tree

_GETTERS = {
    "get_input_embeddings": "input",
    "get_output_embeddings": "head",
    "get_classifier": "head",
}
# Sound, grey, colour, and colour with depth or transparency.
_MOST_RAW_CHANNELS = 4


class _Layer(NamedTuple):
    """A linear layer or a convolution."""

    node: Node
    outputs: int
    inputs: int
    is_convolution: bool
    is_fused: bool
    weight: int

    @property
    def is_open(self) -> bool:
        return not self.is_fused and self.node.inherited_role() is None


def mark_boundaries(tree: Tree) -> None:
    """Give input layers and heads their roles, from the surest evidence to the least sure."""
    tables = [
        use.parameter
        for use in tree.uses
        if use.parameter.ndim == 2 and use.attribute == "weight" and use.node.role == "embedding"
    ]
    widths = {table.shape[1] for table in tables}
    layers = [layer for node in tree.nodes if (layer := _as_layer(node))]
    # Models from transformers and timm, which can be asked about their own ends.
    library_types = set(filter(_getters, {type(node.module) for node in tree.nodes}))
    models = [node for node in tree.nodes if type(node.module) in library_types]
    library_models = set(models)

    tied = set(map(id, tables))
    for layer in layers:
        if layer.weight in tied:
            layer.node.role = layer.node.role or "head"
    for model in models:
        _ask_getters(tree, model)
    for model in dict.fromkeys([*reversed(models), tree.root]):
        inside = [layer for layer in layers if model is tree.root or model in layer.node.lineage()]
        _mark_first_convolution(tree, model, inside)
        if model in library_models:
            _mark_heads_outside_body(tree, model, inside, widths)
    linears = [layer for layer in layers if not layer.is_convolution]
    own = [layer for layer in linears if library_models.isdisjoint(layer.node.lineage())]
    _mark_vocabulary_heads(own, {table.shape[0] for table in tables} - widths, widths)
    _guess_head(linears, own, widths)


def _as_layer(node: Node) -> _Layer | None:
    layout = node.layouts.get("weight")
    if node.is_adapter or layout is None or node.roles["weight"] == "gain":
        return None
    weight = next(
        (u.parameter for u in node.uses if u.attribute == "weight" and not u.is_gain), None
    )
    if weight is None or weight.ndim < 2 or (weight.ndim > 2 and not layout.kernel):
        return None
    outputs, inputs = weight.shape[0], weight.shape[1] * layout.stack
    if layout.transposed or vars(node.module).get("transposed"):
        outputs, inputs = inputs, outputs
    is_fused = layout.parts != 1 or layout.head_dim is not None
    return _Layer(node, outputs, inputs, layout.kernel, is_fused, id(weight))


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


def _mark_first_convolution(tree: Tree, model: Node, layers: list[_Layer]) -> None:
    first = next((layer for layer in layers if layer.is_convolution), None)
    if first is None or first.node.inherited_role() is not None:
        return
    leading = (
        n for n in tree.nodes if (n.role == "embedding" or n.layouts) and model in n.lineage()
    )
    if first.inputs <= _MOST_RAW_CHANNELS or next(leading) is first.node:
        first.node.role = "input"


def _mark_heads_outside_body(
    tree: Tree, model: Node, layers: list[_Layer], widths: set[int]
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
            end.node.role = "head"


def _mark_vocabulary_heads(linears: list[_Layer], vocabularies: set[int], widths: set[int]) -> None:
    """A hidden size can equal a vocabulary by chance, so the layer must also look like an end."""
    later_inputs: dict[Node | None, set[int]] = {}
    next_inputs = None
    for layer in reversed(linears):
        siblings_read = later_inputs.setdefault(layer.node.parent, set())
        is_read = layer.outputs == next_inputs or layer.outputs in siblings_read
        if layer.outputs in vocabularies and not is_read and layer.is_open:
            ends_its_block = not siblings_read and layer.inputs in widths
            if ends_its_block or not any(_listed_blocks(layer.node)):
                layer.node.role = "head"
        siblings_read.add(layer.inputs)
        next_inputs = layer.inputs


def _guess_head(linears: list[_Layer], own: list[_Layer], widths: set[int]) -> None:
    """Failing all else, the last linear layer of the user's own is taken for the head."""
    if not own or any(layer.node.inherited_role() == "head" for layer in own):
        return
    last = own[-1]
    if any(layer.node.inherited_role() == "head" for layer in linears[linears.index(last) :]):
        return
    # One that writes vectors of an embedding's width, or ends a repeated block, is hidden.
    if last.is_open and last.outputs not in widths and not _repeats(last.node):
        last.node.role = "guessed_head"


def _listed_blocks(node: Node) -> Iterator[Node]:
    """The ancestors of a node that are entries of a list of modules."""
    for block in node.lineage():
        holder = block.parent and block.parent.module
        if block is not node and isinstance(holder, nn.ModuleList | nn.Sequential):
            yield block


def _repeats(node: Node) -> bool:
    def signature(block: Node) -> object:
        return type(block.module), [parameter.shape for parameter in block.module.parameters()]

    return any(
        sibling is not block and signature(sibling) == signature(block)
        for block in _listed_blocks(node)
        if block.parent is not None
        for sibling in block.parent.children.values()
    )
