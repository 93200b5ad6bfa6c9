"""Sees the queries and keys that transformers hands to its attention functions.

A transformers attention module asks `ALL_ATTENTION_FUNCTIONS.get_interface` for its kernel at
every pass. We wrap the answer, so the kernel, its arguments and the model's configuration stay as
they are. Registering a kernel of our own would not do: models branch on the kernel's name.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .recording import Recording, active_recording


def uses_attention_functions(module: nn.Module) -> bool:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return code is not None and {"ALL_ATTENTION_FUNCTIONS", "get_interface"} <= set(code.co_names)


@functools.cache
def listen() -> None:
    """Wrap the look-up, once per process. Unwatched modules pass straight through."""
    from transformers import AttentionInterface

    look_up = AttentionInterface.get_interface

    def get_interface(self: Any, attn_implementation: str, default: Any) -> Callable[..., Any]:
        kernel = look_up(self, attn_implementation, default)
        return functools.partial(_attend, kernel, attn_implementation or "eager")

    AttentionInterface.get_interface = get_interface


def _attend(
    kernel: Callable[..., Any], name: str, module: nn.Module, /, *args: Any, **kwargs: Any
) -> Any:
    recording = active_recording(module)
    if recording is not None:
        _record(recording, name, module, *args, **kwargs)
    return kernel(module, *args, **kwargs)


def _record(
    recording: Recording,
    kernel: str,
    module: nn.Module,
    /,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    *,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **options: Any,
) -> None:
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    if "flash" in kernel:
        limits = _flash_limits(query, key, attention_mask, causal, options)
        recording.add(query, key, scale=scaling, **limits)
        return
    # Eager and flex attention are always given their whole mask. SDPA's is left out when causal.
    implied = causal and attention_mask is None and kernel not in ("eager", "flex_attention")
    after = 0 if implied and query.shape[2] > 1 else None
    recording.add(query, key, scale=scaling, mask=attention_mask, after=after)


def _flash_limits(
    query: Tensor, key: Tensor, padding: Tensor | None, causal: bool, options: dict[str, Any]
) -> dict[str, Any]:
    """FlashAttention gets no mask, but padding, a window and the bounds of packed documents."""
    window = options.get("sliding_window")
    if not isinstance(window, tuple):
        window = (-1, -1) if window is None else (window - 1, window - 1)
    # It aligns the last query with the last key, and takes -1 for no limit.
    cached = key.shape[2] - query.shape[2]
    before, after = window[0], 0 if causal else window[1]
    return {
        "mask": None if padding is None else padding[:, None, None, :].bool(),
        "documents": None if cached else _documents(query, padding, options),
        "before": None if before < 0 else before - cached,
        "after": None if after < 0 else after + cached,
    }


def _documents(query: Tensor, padding: Tensor | None, options: dict[str, Any]) -> Tensor | None:
    batch, _, length, _ = query.shape
    if padding is not None:
        return padding  # Padded queries meet only padded keys, and those are masked.
    bounds, positions = options.get("cu_seq_lens_q"), options.get("position_ids")
    if bounds is not None:
        tokens = torch.arange(batch * length, device=bounds.device)
        return torch.bucketize(tokens, bounds, right=True).view(batch, length)
    if positions is not None and positions.shape == (batch, length) == (1, length):
        return torch.cumsum(positions == positions.min(), dim=1)
    return None
