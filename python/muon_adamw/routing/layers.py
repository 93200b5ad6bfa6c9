"""A model's linear maps of every type, each with the widths that it reads and writes."""

from dataclasses import dataclass

from torch import nn

from .rules import Layout
from .tree import Node, Tree, Use

# Sound, grey, colour, and colour with depth or transparency.
MOST_RAW_CHANNELS = 4
_FEW_ROWS = 32
_WHOLE = Layout()


@dataclass(slots=True, eq=False)
class Layer:
    """A linear layer, a convolution, a recurrent layer, or any module with a hidden weight."""

    node: Node
    weight: Use
    outputs: int
    inputs: int
    is_convolution: bool = False
    is_depthwise: bool = False
    is_declared: bool = False
    """A rule has said that this very weight is hidden."""
    gives_features: bool = False
    """A normalization or a hidden activation follows it."""
    restores_width: bool = False
    """It writes a width that was read before it, as the end of a feed-forward block does."""
    is_paired: bool = False
    """It looks like one of two outputs, so a layer that reads it does not make it hidden."""
    last_weights: tuple[str, ...] = ()
    """The weights that write the output, if others of the module do not."""

    @property
    def is_open(self) -> bool:
        """Whether its role is still to be found."""
        return not self.is_declared and self.node.inherited_role() is None

    @property
    def is_narrow(self) -> bool:
        """Whether it has as few rows as heads and gates tend to have."""
        if self.outputs <= MOST_RAW_CHANNELS:
            return self.outputs < self.inputs and (self.is_convolution or not self.restores_width)
        is_steep = self.outputs < _FEW_ROWS and 4 * self.outputs <= self.inputs
        return is_steep and not self.gives_features and not self.restores_width

    def assign(self, role: str) -> None:
        if self.last_weights:
            self.node.roles.update(dict.fromkeys(self.last_weights, role))
            self.is_declared = True
        else:
            self.node.role = role


def find_layers(tree: Tree) -> list[Layer]:
    """The layers in the order of their declaration, frozen or not, and without adapters."""
    nodes = (node for node in tree.nodes if node.roles and not node.is_adapter)
    return [layer for node in nodes if (layer := _as_layer(node))]


def _as_layer(node: Node) -> Layer | None:
    weights = [
        use
        for use in node.uses
        if node.roles.get(use.attribute) == "hidden" and use.parameter.ndim > 1 and not use.is_gain
    ]
    if not weights:
        return None
    layer = _of_weight(weights[0])
    if len(weights) == 1:
        return layer
    if isinstance(node.module, nn.RNNBase | nn.RNNCellBase):
        return _recurrent(node.module, weights)
    layers = [_of_weight(use) for use in weights]
    layer = next((each for each in layers if each.weight.attribute == "weight"), layer)
    layer.inputs = max(each.inputs for each in layers)
    return layer


def _of_weight(use: Use) -> Layer:
    node, shape = use.node, use.parameter.shape
    layout = node.layouts.get(use.attribute, _WHOLE)
    if layout.kernel:
        outputs, inputs = shape[0], shape[1] * layout.stack
    else:
        outputs, inputs = shape[-2], shape[-1]
    is_depthwise = layout.kernel and layout.stack > 1 and layout.stack in (inputs, outputs)
    if layout.transposed or (layout.kernel and vars(node.module).get("transposed")):
        outputs, inputs = inputs, outputs
    is_fused = layout.parts != 1 or layout.head_dim is not None
    is_declared = is_fused or node.has_outer_layout or use.attribute != "weight"
    return Layer(node, use, outputs, inputs, layout.kernel, is_depthwise, is_declared)


def _recurrent(module: nn.RNNBase | nn.RNNCellBase, weights: list[Use]) -> Layer:
    outputs, last = module.hidden_size, weights
    if isinstance(module, nn.RNNBase):
        outputs = (module.proj_size or outputs) * (1 + module.bidirectional)
        suffix = f"_l{module.num_layers - 1}"
        last = [use for use in weights if use.attribute.removesuffix("_reverse").endswith(suffix)]
    names = tuple(use.attribute for use in last)
    return Layer(
        last[0].node, last[0], outputs, module.input_size, gives_features=True, last_weights=names
    )
