"""QK-Clip for `nn.MultiheadAttention`, and so for PyTorch's transformer layers."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from .layout import QKLayout
from .recording import active_recording


def layout_of(attention: nn.MultiheadAttention) -> QKLayout:
    if attention.in_proj_weight is None or attention.bias_k is not None:
        raise ValueError("MultiheadAttention with kdim, vdim or add_bias_kv is not supported")
    return QKLayout.fused(attention, heads=attention.num_heads, head_dim=attention.head_dim)


def before_forward(attention: nn.MultiheadAttention, args: Any, kwargs: Any) -> None:
    _record(attention, *args, **kwargs)


def _record(
    attention: nn.MultiheadAttention,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    *_: object,
    **__: object,
) -> None:
    """Takes the module's own arguments, and projects again: it never shows its queries."""
    recording = active_recording(attention)
    if recording is None:
        return
    with torch.no_grad():
        query, key = _project(attention, query, part=0), _project(attention, key, part=1)
        batch, heads = query.shape[:2]
        if attn_mask is not None and attn_mask.ndim == 3:
            attn_mask = attn_mask.unflatten(0, (batch, heads))
        mask = None if attn_mask is None else _additive(attn_mask)
        if key_padding_mask is not None:
            padding = _additive(key_padding_mask).view(batch, 1, 1, -1)
            mask = padding if mask is None else mask + padding
        recording.add(query, key, scale=None, mask=mask)


def _project(attention: nn.MultiheadAttention, inputs: Tensor, part: int) -> Tensor:
    """The queries (part 0) or keys (part 1) as (batch, heads, positions, head_dim)."""
    if inputs.ndim == 2:
        inputs = inputs[None]
    elif not attention.batch_first:
        inputs = inputs.transpose(0, 1)
    bias = None if attention.in_proj_bias is None else attention.in_proj_bias.chunk(3)[part]
    projected = linear(inputs, attention.in_proj_weight.chunk(3)[part], bias)
    return projected.view(*inputs.shape[:2], attention.num_heads, -1).transpose(1, 2)


def _additive(mask: Tensor) -> Tensor:
    """In this module's boolean masks, True hides a key."""
    return mask if mask.is_floating_point() else torch.where(mask, -math.inf, 0.0)
