"""Which rows of which weights make each head's logits."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class HeadRows:
    """Head h owns `size` outputs of `projection` from `start + h * stride` on.

    Clipping multiplies their weights and biases by γ to the `power`.
    """

    projection: nn.Module
    start: int
    size: int
    stride: int
    power: float

    def indices(self, heads: int) -> Tensor:
        """The outputs, as (heads, size)."""
        starts = self.start + self.stride * torch.arange(heads, device="cpu")
        return starts[:, None] + torch.arange(self.size, device="cpu")


@dataclass(frozen=True)
class QKLayout:
    """Where one attention layer keeps its queries and keys. Build it with a class method."""

    heads: int
    head_dim: int
    rows: tuple[HeadRows, ...]
    shared_keys: bool = False

    @classmethod
    def separate(cls, query: nn.Module, key: nn.Module, *, head_dim: int) -> "QKLayout":
        """Multi-head or grouped-query attention with a projection each."""
        heads, key_heads = _count_heads(query, head_dim), _count_heads(key, head_dim)
        queries = HeadRows(query, 0, head_dim, head_dim, power=0.5)
        return cls._paired(heads, key_heads, queries, replace(queries, projection=key))

    @classmethod
    def fused(
        cls, qkv: nn.Module, *, heads: int, head_dim: int, interleaved: bool = False
    ) -> "QKLayout":
        """One projection: all queries, then keys, then values, with grouped keys or without.

        With `interleaved`, it holds the first head's query, key and value, then the second's.
        """
        key_heads, odd = divmod(_count_heads(qkv, head_dim) - heads, 2)
        if (
            odd
            or min(heads, key_heads) < 1
            or heads % key_heads
            or (interleaved and key_heads != heads)
        ):
            raise ValueError(
                f"a projection with {outputs(qkv)} outputs does not hold the queries, keys and "
                f"values of {heads} heads of width {head_dim}; check heads and head_dim"
            )
        queries = HeadRows(qkv, 0, head_dim, 3 * head_dim if interleaved else head_dim, power=0.5)
        keys = replace(queries, start=head_dim if interleaved else heads * head_dim)
        return cls._paired(heads, key_heads, queries, keys)

    @classmethod
    def latent(
        cls, query: nn.Module, key_value: nn.Module, *, content_dim: int, rotary_dim: int
    ) -> "QKLayout":
        """Latent attention, given its two up-projections.

        Per head, `query` holds content then rotary rows, and `key_value` key then value rows.
        """
        head_dim = content_dim + rotary_dim
        heads = _count_heads(query, head_dim)
        rows = (
            HeadRows(query, 0, content_dim, head_dim, power=0.5),
            HeadRows(key_value, 0, content_dim, outputs(key_value) // heads, power=0.5),
            # All heads share the rotary key, so the rotary query takes the whole factor.
            HeadRows(query, content_dim, rotary_dim, head_dim, power=1.0),
        )
        return cls(heads, head_dim, rows)

    @classmethod
    def _paired(cls, heads: int, key_heads: int, queries: HeadRows, keys: HeadRows) -> "QKLayout":
        if key_heads == heads:
            return cls(heads, queries.size, (queries, keys))
        # Scaling a shared key would shrink its other heads too.
        return cls(heads, queries.size, (replace(queries, power=1.0),), shared_keys=True)

    def parameters(self) -> list[nn.Parameter]:
        """The weights and biases that clipping rescales, as the model holds them now."""
        return [tensor for rows in self.rows for tensor, _ in output_axes(rows.projection)]

    def trainable(self) -> bool:
        return all(parameter.requires_grad for parameter in self.parameters())


def output_axes(projection: nn.Module) -> list[tuple[nn.Parameter, int]]:
    """A projection's weight and bias, each with the axis that counts its outputs."""
    kind = type(projection).__name__
    bias: Any
    weight: Any
    if isinstance(projection, nn.MultiheadAttention):
        weight, bias = projection.in_proj_weight, projection.in_proj_bias
    elif inner := next(projection.named_children(), None):
        raise ValueError(
            f"its projection is a {kind} with `{inner[0]}` inside, such as an adapter or a "
            "parametrization, so rescaling the weight would not rescale the output; merge it first"
        )
    else:
        weight, bias = getattr(projection, "weight", None), getattr(projection, "bias", None)
    if not (isinstance(weight, nn.Parameter) and weight.ndim == 2 and weight.is_floating_point()):
        raise ValueError(
            f"its projection, a {kind}, has no floating-point matrix to rescale; quantised "
            "weights and those flattened by FSDP1 or ZeRO-3 cannot be clipped (FSDP2's can)"
        )
    # transformers' Conv1D stores (in, out).
    transposed = any(base.__name__ == "Conv1D" for base in type(projection).__mro__)
    return [(weight, int(transposed))] + ([] if bias is None else [(bias, 0)])


def outputs(projection: nn.Module) -> int:
    weight, axis = output_axes(projection)[0]
    return weight.shape[axis]


def _count_heads(projection: nn.Module, head_dim: int) -> int:
    if head_dim < 1 or outputs(projection) % head_dim:
        raise ValueError(
            f"head_dim={head_dim} does not divide a projection's {outputs(projection)} outputs"
        )
    return outputs(projection) // head_dim
