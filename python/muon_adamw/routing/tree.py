"""A model as a tree, seen through the wrappers that rename, copy or hide its modules."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy
from torch.nn.utils.parametrize import ParametrizationList

from .. import compat
from .._core import RoutingError
from .._dtensors import flattening_fault
from .rules import Layout

_PARALLEL = (DistributedDataParallel, nn.DataParallel)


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

    def is_in_block(self, lists: tuple[type, ...], below: "Node | None" = None) -> bool:
        """Whether one of its ancestors, short of `below`, is an entry in such a list of modules."""
        block = self.parent
        while block is not below and block is not None and block.parent is not None:
            if isinstance(block.parent.module, lists):
                return True
            block = block.parent
        return False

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
        self._ancestors: set[int] = set()

    def visit(self, module: nn.Module, node: Node, path: str, wrapped_path: str) -> None:
        node.module = module  # The innermost of a wrapper's, and the last of several copies.
        self.nodes_of.setdefault(id(module), []).append(node)
        for key, parameter in compat.own_parameters(module).items():
            if parameter is not None:
                attribute, is_gain = _hooked_attribute(module, key)
                self._add(Use(parameter, node, attribute, path + key, wrapped_path + key, is_gain))
        if compat.submodules(module):
            self._visit_children(module, node, path, wrapped_path)

    def _visit_children(self, module: nn.Module, node: Node, path: str, wrapped_path: str) -> None:
        self._ancestors.add(id(module))
        is_peft = hasattr(type(module), "adapter_layer_names")
        for key, child in compat.submodules(module).items():
            if child is None or id(child) in self._ancestors:  # The latter is a back reference.
                continue
            inner, wrapped = f"{path}{key}.", f"{wrapped_path}{key}."
            if key in compat.WRAPPED_CHILDREN or (
                key == "module" and isinstance(module, _PARALLEL)
            ):
                self.visit(child, node, path, wrapped)
            elif is_peft and key == "modules_to_save":  # Trainable copies of the layer.
                for name, copy in child.named_children():
                    self.visit(copy, node, f"{inner}{name}.", f"{wrapped}{name}.")
            elif is_peft and key in ("base_layer", "original_module"):
                self.visit(child, node, inner, wrapped)
            elif isinstance(child, ParametrizationList) and node.parent is not None:
                self._visit_parametrized(child, node.parent, key, inner, wrapped)
            else:
                if key not in node.children:
                    node.children[key] = Node(child, node, is_peft or node.is_adapter)
                    self.nodes.append(node.children[key])
                self.visit(child, node.children[key], inner, wrapped)
        self._ancestors.remove(id(module))

    def _visit_parametrized(
        self, originals: ParametrizationList, owner: Node, attribute: str, path: str, wrapped: str
    ) -> None:
        is_weight_norm = type(originals[0]).__name__ == compat.WEIGHT_NORM_CLASS
        for key, parameter in originals.named_parameters(remove_duplicate=False):
            is_weight = key == "original" or (is_weight_norm and key == "original1")
            is_gain = is_weight_norm and key == "original0"
            name = attribute if is_weight else key
            self._add(Use(parameter, owner, name, path + key, wrapped + key, is_gain))

    def _add(self, use: Use) -> None:
        if fault := flattening_fault(use.parameter):
            raise RoutingError(f"{use.name!r} {fault}.")
        if is_lazy(use.parameter):
            raise RoutingError(
                f"{use.name!r} belongs to a lazy module and has no shape yet. "
                "Run one batch through the model first."
            )
        use.node.uses.append(use)
        self.uses.append(use)


@contextmanager
def read_tree(model: nn.Module) -> Iterator[Tree]:
    """The model's tree, for the length of the block."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected the model, a torch.nn.Module, not a {type(model).__name__}")
    tree = Tree(model)
    try:
        with compat.collector_paused():
            tree.visit(model, tree.root, "", "")
            yield tree
    finally:
        # Cycles left here would keep a deleted model's weights in memory.
        for node in tree.nodes:
            node.children.clear()
            node.uses.clear()


def _hooked_attribute(module: nn.Module, key: str) -> tuple[str, bool]:
    """Undo the renaming by hook-based weight norm, spectral norm and pruning."""
    stem, _, suffix = key.rpartition("_")
    if suffix in ("g", "v", "orig") and compat.forward_pre_hooks(module) and stem in vars(module):
        return stem, suffix == "g"
    return key, False
