"""A model as a tree, seen through the wrappers that rename, copy or hide its modules."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.parametrize import ParametrizationList

from .._core import RoutingError
from .._dtensors import flattening_fault
from .rules import Layout

# Children through which torch.compile, activation checkpointing and FSDP1 hold the real module.
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
# Children of PEFT's wrappers that are the layer itself, or trainable copies of it.
_PEFT_LAYER = ("base_layer", "original_module", "modules_to_save")


@dataclass(slots=True, eq=False)
class Node:
    """One position in the model. A wrapper, the module in it and copies of it share a node."""

    module: nn.Module
    parent: "Node | None"
    is_adapter: bool = False
    children: dict[str, "Node"] = field(default_factory=dict)
    uses: list["Use"] = field(default_factory=list)
    role: str | None = None
    """Covers every weight at or under this node."""
    roles: dict[str, str] = field(default_factory=dict)
    """Of this node's own parameters, by attribute, as are `layouts`."""
    layouts: dict[str, Layout] = field(default_factory=dict)
    has_outer_layout: bool = False
    """An outer module's rule gave its weight a layout, and so declared it hidden."""
    is_one_layer: bool = False

    def lineage(self) -> Iterator["Node"]:
        """This node, then its ancestors."""
        node: Node | None = self
        while node is not None:
            yield node
            node = node.parent

    def named_uses(self, prefix: str = "") -> Iterator[tuple[str, "Use"]]:
        """Every use at or under this node, by its path from here without any wrapper."""
        for use in self.uses:
            yield prefix + use.attribute, use
        for key, child in self.children.items():
            yield from child.named_uses(f"{prefix}{key}.")

    def inherited_role(self) -> str | None:
        node = self
        while node.role is None and node.parent is not None:
            node = node.parent
        return node.role


@dataclass(slots=True, eq=False)
class Use:
    """One name of a parameter. A tied parameter has several."""

    parameter: nn.Parameter
    node: Node
    attribute: str
    """The owner's name for it: `weight`, also when a parametrization keeps it elsewhere."""
    name: str
    """Its path without wrappers such as DDP's, which is the same however the model is run."""
    wrapped_name: str
    is_gain: bool = False


class Tree:
    """Every node and every use of a parameter, in the order of `model.modules()`."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.root = Node(model, None)
        self.nodes = [self.root]
        self.uses: list[Use] = []
        self.nodes_of: dict[int, list[Node]] = {}
        self._open: set[int] = set()

    def _visit(self, module: nn.Module, node: Node, path: str, wrapped_path: str) -> None:
        self._open.add(id(module))
        self.nodes_of.setdefault(id(module), []).append(node)
        for key, parameter in module._parameters.items():
            if parameter is not None:
                attribute, is_gain = _hooked_attribute(module, key)
                self._add(Use(parameter, node, attribute, path + key, wrapped_path + key, is_gain))
        for key, child in module._modules.items():
            # A child that is also an ancestor is a back reference.
            if child is not None and id(child) not in self._open:
                self._visit_child(module, node, key, child, path, f"{wrapped_path}{key}.")
        self._open.remove(id(module))

    def _visit_child(
        self, module: nn.Module, node: Node, key: str, child: nn.Module, path: str, wrapped: str
    ) -> None:
        is_parallel = isinstance(module, DistributedDataParallel | nn.DataParallel)
        if key in _WRAPPED or (is_parallel and key == "module"):
            node.module = child
            return self._visit(child, node, path, wrapped)
        path = f"{path}{key}."
        is_peft = hasattr(type(module), "adapter_layer_names")
        if is_peft and key in _PEFT_LAYER:
            layers = child._modules if key == "modules_to_save" else {"": child}
            for name, layer in layers.items():
                if layer is not None:
                    node.module, suffix = layer, name and f"{name}."
                    self._visit(layer, node, path + suffix, wrapped + suffix)
        elif isinstance(child, ParametrizationList) and node.parent is not None:
            self._visit_parametrized(child, node, key, path, wrapped)
        else:
            self._visit(child, self._child(node, key, child, is_peft), path, wrapped)

    def _visit_parametrized(
        self, originals: ParametrizationList, node: Node, attribute: str, path: str, wrapped: str
    ) -> None:
        owner = node.parent or node
        is_weight_norm = type(originals[0]).__name__ == "_WeightNorm"
        for key, parameter in originals.named_parameters(remove_duplicate=False):
            is_weight = key == "original" or (is_weight_norm and key == "original1")
            is_gain = is_weight_norm and key == "original0"
            name = attribute if is_weight else key
            self._add(Use(parameter, owner, name, path + key, wrapped + key, is_gain))

    def _child(self, node: Node, key: str, module: nn.Module, is_adapter: bool) -> Node:
        if key not in node.children:
            node.children[key] = Node(module, node, is_adapter or node.is_adapter)
            self.nodes.append(node.children[key])
        return node.children[key]

    def _add(self, use: Use) -> None:
        _check_whole(use)
        use.node.uses.append(use)
        self.uses.append(use)


@contextmanager
def read_tree(model: nn.Module) -> Iterator[Tree]:
    """The model's tree, for the length of the block."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected the model, a torch.nn.Module, not a {type(model).__name__}")
    tree, was_collecting = Tree(model), gc.isenabled()
    # With so many new objects, the collector would walk a large model again and again.
    gc.disable()
    try:
        tree._visit(model, tree.root, "", "")
        yield tree
    finally:
        # Cycles left here would keep a deleted model's weights in memory.
        for node in tree.nodes:
            node.children.clear()
            node.uses.clear()
        for contents in (tree.nodes, tree.uses, tree.nodes_of):
            contents.clear()
        if was_collecting:
            gc.enable()


def _hooked_attribute(module: nn.Module, key: str) -> tuple[str, bool]:
    """Undo the renaming by hook-based weight norm, spectral norm and pruning."""
    stem, _, suffix = key.rpartition("_")
    if suffix in ("g", "v", "orig") and module._forward_pre_hooks and stem in vars(module):
        return stem, suffix == "g"
    return key, False


def _check_whole(use: Use) -> None:
    if fault := flattening_fault(use.parameter):
        raise RoutingError(f"{use.name!r} {fault}.")
    if isinstance(use.parameter, nn.UninitializedParameter):
        raise RoutingError(
            f"{use.name!r} belongs to a lazy module and has no shape yet. "
            "Run one batch through the model first."
        )
