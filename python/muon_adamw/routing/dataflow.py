"""Settles heads and routers from one forward pass on an example."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from .._core import RoutingError
from .._dtensors import is_dtensor
from .example import as_arguments, undone_afterwards
from .layers import Layer
from .models import Models
from .tracing import Flow, Trace, merged
from .tree import Node, Tree, Use

Findings = Mapping[str, str | None]
"""By name, the role of each matrix that a pass applied, or None where it left a doubt."""

# The ends of the names under which models return what is not a prediction.
_STATES = (
    *("hidden_state", "hidden_states", "attentions", "attention_weights", "past_key_values"),
    *("cache", "cache_params", "mems"),
)


def observe(tree: Tree, layers: list[Layer], example_inputs: object) -> Findings:
    """Run each of the tree's models on its example, and say what its matrices turned out to be."""
    by_node = {layer.node: layer for layer in layers}
    findings: dict[str, str | None] = {}
    for model, example in _examples(tree, example_inputs):
        uses = [use for _, use in model.named_uses() if _is_matrix(use)]
        known = sum(1 << at for at, use in enumerate(uses) if _is_layer_weight(use))
        trace, outputs, states = _run(model.module, example, uses, known)
        roles = {
            use.name: _role(1 << at, by_node.get(use.node), trace, outputs, states)
            for at, use in enumerate(uses)
            if trace.applied >> at & 1
        }
        # Where no head follows a narrowing layer, it predicts, and what is added refines that.
        is_refined = "narrowing" in roles.values() and "head" not in roles.values()
        settled = {"narrowing": None, "residual": "hidden"}
        for name, role in roles.items():
            is_guess = is_refined and role in settled
            findings[name] = "guessed_head" if is_guess else settled.get(role or "", role)
    return findings


def _examples(tree: Tree, example_inputs: object) -> list[tuple[Node, object]]:
    if not isinstance(tree.model, Models):
        return [(tree.root, example_inputs)]
    models = tree.root.children
    if isinstance(example_inputs, Mapping) and set(map(str, example_inputs)) <= models.keys():
        pairs = [(models[str(key)], example) for key, example in example_inputs.items()]
    elif isinstance(example_inputs, list | tuple) and len(example_inputs) == len(models):
        pairs = list(zip(models.values(), example_inputs, strict=True))
    else:
        raise TypeError(
            f"for a list or dict of models, example_inputs is a list with one entry for each of "
            f"the {len(models)} modules, or a dict with their keys; None leaves a model unrun"
        )
    return [(model, example) for model, example in pairs if example is not None]


def apply_findings(tree: Tree, layers: list[Layer], findings: Findings) -> None:
    """Give the roles that a pass found to the matrices that no rule has spoken for."""
    # Once a layer is gone, the one before it may have become the head.
    is_current = findings.keys() <= {use.name for use in tree.uses}
    for layer in layers:
        role = findings.get(layer.weight.name)
        if role and layer.is_open and (is_current or role != "hidden"):
            layer.assign(role)
    for use in tree.uses:
        is_unknown = use.attribute not in use.node.roles and use.node.inherited_role() is None
        if is_unknown and findings.get(use.name) == "head":
            use.node.roles[use.attribute] = "head"


def _is_layer_weight(use: Use) -> bool:
    return use.node.roles.get(use.attribute) == "hidden"


def _is_matrix(use: Use) -> bool:
    is_elementwise = use.is_gain or use.node.roles.get(use.attribute) in ("bias", "gain")
    return use.parameter.ndim > 1 and use.attribute != "bias" and not is_elementwise


def _run(
    model: nn.Module, example: object, uses: list[Use], layer_weights: int
) -> tuple[Trace, Flow, Flow]:
    """The trace of one pass, the flow into its predictions, and the flow into its states."""
    name = type(model).__name__
    if any(is_dtensor(use.parameter) for use in uses):
        raise RoutingError(
            f"example_inputs cannot be followed through {name}, whose weights are sharded. Print "
            "route(model, example_inputs=...) before sharding, and name its heads in overrides."
        )
    args, kwargs = arguments = as_arguments(example)
    trace = Trace([use.parameter for use in uses], layer_weights)
    trace.protect(model.parameters())
    with undone_afterwards(model, arguments):
        try:
            with trace:
                result = model(*args, **kwargs)
        except Exception as error:
            raise RoutingError(
                f"{name} failed on example_inputs with {type(error).__name__}: {error}\n"
                "Pass what its forward takes: a tensor, a tuple of positional arguments or a "
                "mapping of keyword arguments, on the model's device. It runs without gradients."
            ) from error
        finally:
            trace.restore_parameters()
    returned = [(trace.flow_of(each), is_state) for each, is_state in _returned(result, set())]
    if not any(flow.sources for flow, _ in returned):
        raise RoutingError(
            f"{name} returned no tensor that depends on its weights, so example_inputs cannot show "
            "its heads. Leave example_inputs out, or route a module that returns its predictions."
        )
    outputs = merged(flow for flow, is_state in returned if not is_state)
    return trace, outputs, merged(flow for flow, is_state in returned if is_state)


def _returned(value: Any, seen: set[int], is_state: bool = False) -> Iterator[tuple[Tensor, bool]]:
    """The tensors in any structure, such as a distribution, and whether each is only a state."""
    if isinstance(value, Tensor):
        yield value, is_state
        return
    if id(value) in seen or isinstance(value, nn.Module | type):
        return
    seen.add(id(value))
    is_state = is_state or type(value).__name__.endswith("Cache")
    for key, member in _members(value):
        yield from _returned(member, seen, is_state or str(key).endswith(_STATES))


def _members(value: Any) -> list[tuple[object, object]]:
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, tuple | list):
        return list(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    slots = [(key, getattr(value, key, None)) for key in getattr(value, "__slots__", ())]
    return [*slots, *getattr(value, "__dict__", {}).items()]


def _role(bit: int, layer: Layer | None, trace: Trace, outputs: Flow, states: Flow) -> str | None:
    is_narrow = layer is not None and layer.is_narrow
    is_feeding, is_returned = bit & trace.feeding, bit & outputs.sources
    is_scoring = bit & trace.choosing or (is_narrow and bit & trace.squashed)
    if is_scoring and (bit & trace.multiplying or (is_feeding and not is_returned)):
        # Linear attention also takes the softmax of one layer's output, but of a wide one.
        return "router" if layer is not None and layer.outputs < layer.inputs else None
    if is_returned and bit & trace.residual:
        return None if is_narrow else "residual"
    if is_returned and not is_feeding:
        return "head"
    if is_returned:
        # Both returned and used: a latent's mean, or else a hidden state or cache without a name.
        if bit & trace.attended:
            return None
        narrows = layer is not None and layer.outputs < layer.inputs
        return "guessed_head" if bit & outputs.unchanged else "narrowing" if narrows else None
    if not is_feeding and not bit & states.sources:
        return "guessed_head"  # Its output left the pass some other way, such as an attribute.
    is_input = layer is not None and layer.is_convolution and bit & trace.on_raw_input
    return "input" if is_input else "hidden"
