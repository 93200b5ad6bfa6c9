"""Rules for torch_geometric, whose layers keep their weights in types of their own."""

from typing import Any

from .registry import ONE_LAYER, Entries, Layout, Rule

_TRANSPOSED = Layout(transposed=True)


def _basic_gnn(m: Any) -> Entries:
    """With jumping knowledge a linear layer follows the convolutions, and reads them all."""
    return {"lin": "head", "convs": "hidden"} if hasattr(m, "lin") else {}


RULES: dict[str, Rule] = {
    "Linear": {"weight": Layout()},
    "HeteroLinear": {"weight": _TRANSPOSED},
    # The weights of a graph convolution act side by side, on the node and on its neighbours.
    "MessagePassing HeteroConv HeteroDictLinear Dense*Conv": {"": ONE_LAYER},
    "GATConv GATv2Conv SuperGATConv DenseGATConv": dict.fromkeys(
        ("att", "att_src", "att_dst", "att_edge", "att_l", "att_r"), "gain"
    ),
    "RGCNConv": {"weight": _TRANSPOSED, "root": _TRANSPOSED},
    "ARMAConv": dict.fromkeys(("weight", "init_weight", "root_weight"), _TRANSPOSED),
    "GatedGraphConv": {"weight": _TRANSPOSED},
    "GCN2Conv": {"weight1": _TRANSPOSED, "weight2": _TRANSPOSED},
    "BasicGNN": _basic_gnn,
}
