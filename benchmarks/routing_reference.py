"""A model's heads and hidden matrices, read from the autograd graph of one forward pass.

It shares no code with routing, which reads module types or watches operators as they run. This
walks backwards from the outputs, and knows nothing of modules.
"""

import sys
from dataclasses import dataclass
from functools import cache

import torch

PRODUCTS = ("Mm", "Addmm", "Bmm", "Baddbmm", "Convolution", "MkldnnRnnLayer", "GroupedMm")
STATES = ("hidden_states", "attentions", "past_key_values")


@dataclass
class Reference:
    heads: set
    """The names of the output layers' and the routers' weights."""
    hidden: set
    """Those of all other matrices that ran, less depthwise and first convolutions."""


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, dict):
        value = [member for key, member in value.items() if key not in STATES]
    return (
        [t for member in value for t in tensors_in(member)]
        if isinstance(value, list | tuple)
        else []
    )


def kind(node):
    return node.name().rpartition("Backward")[0]


def operands(node):
    return [operand for operand, _ in node.next_functions if operand is not None]


def is_depthwise(node):
    return (
        kind(node) == "Convolution" and node._saved_groups > 1 and node._saved_weight.shape[1] == 1
    )


class Graph:
    def __init__(self, model):
        self.names = {p: name for name, p in model.named_parameters()}
        for method in ("leaves", "matrices", "nearest", "upstream"):
            setattr(self, method, cache(getattr(self, method)))

    def leaves(self, node):
        """The parameters of which a node is a function, or None if a signal enters it."""
        if hasattr(node, "variable"):
            return frozenset([node.variable]) if node.variable in self.names else None
        if kind(node) in (*PRODUCTS, "Embedding"):
            return None
        found = [self.leaves(operand) for operand in operands(node)]
        return None if None in found else frozenset().union(*found)

    def matrices(self, node):
        """The weight matrices that a node applies."""
        if kind(node) not in PRODUCTS or is_depthwise(node):
            return frozenset()
        edges = [operand for operand, _ in node.next_functions]
        # A signal that is raw data plus a learned table looks like a weight, but for its place.
        places = {"Mm": [1], "Addmm": [2], "Convolution": [1], "MkldnnRnnLayer": [1, 2]}
        chosen = [edges[at] for at in places.get(kind(node), range(len(edges)))]
        found = (p for edge in chosen if edge is not None for p in self.leaves(edge) or ())
        return frozenset(p for p in found if p.ndim > 1 and p.numel() > p.shape[0])

    def nearest(self, node):
        """The products and lookups whose results reach a node without passing a matrix."""
        if self.matrices(node) or kind(node) == "Embedding":
            return frozenset([node])
        return frozenset().union(*map(self.nearest, operands(node)))

    def upstream(self, node):
        own = self.nearest(node) if self.matrices(node) or kind(node) == "Embedding" else ()
        return frozenset(own).union(*map(self.upstream, operands(node)))

    def is_residual(self, node):
        """Whether it adds to a stream of features something that was computed from that stream."""
        if kind(node) not in ("Add", "Sub") or len(operands(node)) != 2:
            return False
        a, b = operands(node)
        return any(
            self.nearest(stream) & (self.upstream(branch) - self.nearest(branch))
            for stream, branch in ((a, b), (b, a))
        )


def walk(starts, stop=lambda node: False):
    seen, pending = set(), list(starts)
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            pending += [] if stop(node) else operands(node)
    return seen


def reference(model, outputs):
    """`outputs` is what `model` returned, with every parameter requiring a gradient."""
    sys.setrecursionlimit(max(sys.getrecursionlimit(), 100_000))
    graph = Graph(model)
    ends = [t.grad_fn for t in tensors_in(outputs) if t.grad_fn is not None]
    nodes = sorted(walk(ends), key=lambda node: node._sequence_nr())
    for node in nodes:  # In the order of the forward pass, which keeps the recursion shallow.
        graph.leaves(node), graph.nearest(node), graph.upstream(node)

    last = walk(ends, stop=lambda node: graph.matrices(node) or graph.is_residual(node))
    heads = {p for node in last for p in graph.matrices(node)}
    for node in nodes:
        if kind(node) in ("Softmax", "Topk") and len(scorers := graph.nearest(node)) == 1:
            scores = (p for scorer in scorers for p in graph.matrices(scorer))
            heads.update(p for p in scores if 2 * p.shape[0] <= p.shape[1])
    first = {
        p
        for node in nodes
        if kind(node) == "Convolution" and graph.upstream(node) == {node}
        for p in graph.matrices(node)
    }
    hidden = {p for node in nodes for p in graph.matrices(node)} - heads - first
    hidden = {p for p in hidden if p.numel() > max(p.shape)}
    return Reference({graph.names[p] for p in heads}, {graph.names[p] for p in hidden})
