"""Rules for the modules of `torch.nn`."""

from torch import nn

from ... import compat
from .registry import Entries, Layout, Rule

_WHOLE = Layout()


def _attention(module: nn.MultiheadAttention) -> Entries:
    alone = Layout(head_dim=module.head_dim)
    return {
        "in_proj_weight": Layout(parts=3, head_dim=module.head_dim),
        "q_proj_weight": alone,
        "k_proj_weight": alone,
        "v_proj_weight": alone,
        "out_proj": "hidden",
    }


def _recurrent(gates: int) -> Rule:
    def entries(module: nn.Module) -> Entries:
        layouts = {"weight_ih": Layout(gates), "weight_hh": Layout(gates), "weight_hr": _WHOLE}
        layers = [f"_l{index}" for index in range(getattr(module, "num_layers", 0))]
        suffixes = ["", *layers, *(f"{layer}_reverse" for layer in layers)]
        return {name + suffix: layout for name, layout in layouts.items() for suffix in suffixes}

    return entries


RULES: dict[str, Rule] = {
    "Linear": {"weight": _WHOLE},
    # A transposed convolution stores (in, out, *kernel): the weight of the convolution that it
    # is the adjoint of. Both share one matrix, up to a transposition that Muon commutes with.
    compat.CONVOLUTION_CLASS: lambda m: {"weight": Layout(stack=m.groups, kernel=True)},
    "Embedding EmbeddingBag": {"": "embedding"},
    "AdaptiveLogSoftmaxWithLoss": {"": "head"},
    "MultiheadAttention": _attention,
    "TransformerEncoderLayer TransformerDecoderLayer": {"linear1": "hidden", "linear2": "hidden"},
    "RNN RNNCell": _recurrent(1),
    "GRU GRUCell": _recurrent(3),
    "LSTM LSTMCell": _recurrent(4),
}
