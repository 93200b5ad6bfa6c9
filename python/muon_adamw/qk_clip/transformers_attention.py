"""Sees the queries and keys that transformers hands to its attention functions.

A transformers attention module looks its kernel up in `ALL_ATTENTION_FUNCTIONS` at every pass. We
wrap the answer, so the kernel, its arguments and the model's configuration stay as they are.
Registering a kernel of our own would not do: models branch on the kernel's name.
"""

import functools
import inspect
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from .recording import Recording, active_recording

Kernel = Callable[..., Any]

# By (class or module, attribute): what it held before, or None if inherited, and our wrapper.
_patches: dict[tuple[Any, str], tuple[Kernel | None, Kernel]] = {}
_clips: "weakref.WeakSet[object]" = weakref.WeakSet()


def uses_attention_functions(module: nn.Module) -> bool:
    return "ALL_ATTENTION_FUNCTIONS" in _names_in_forward(module)


def patch(clip: object, modules: Iterable[nn.Module]) -> None:
    """Wrap the kernels that `modules` may call. Unwatched modules pass straight through."""
    for module in filter(uses_attention_functions, modules):
        from transformers import AttentionInterface

        _clips.add(clip)
        names = _names_in_forward(module)
        if "get_interface" in names:
            _replace(AttentionInterface, "get_interface", _wrap_look_up)
            continue
        # Before transformers 5.1, a module indexes the table, or calls its file's eager kernel.
        _replace(AttentionInterface, "__getitem__", _wrap_look_up)
        file = inspect.getmodule(inspect.unwrap(type(module).forward))
        for name in names:
            if name.endswith("eager_attention_forward") and hasattr(file, name):
                _replace(file, name, lambda kernel: functools.partial(_attend, kernel, "eager"))


def unpatch(clip: object) -> None:
    """After the last clip, leave transformers as it was."""
    _clips.discard(clip)
    if _clips:
        return
    for (owner, name), (original, wrapper) in _patches.items():
        if vars(owner).get(name) is not wrapper:
            continue  # Another library has patched it since, and that patch must stay.
        if original is None:
            delattr(owner, name)
        else:
            setattr(owner, name, original)
    _patches.clear()


def _names_in_forward(module: nn.Module) -> tuple[str, ...]:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return () if code is None else code.co_names


def _replace(owner: Any, name: str, wrap: Callable[[Kernel], Kernel]) -> None:
    if (owner, name) not in _patches:
        wrapper = wrap(getattr(owner, name))
        _patches[owner, name] = vars(owner).get(name), wrapper
        setattr(owner, name, wrapper)


def _wrap_look_up(look_up: Callable[..., Kernel]) -> Callable[..., Kernel]:
    def wrapper(self: Any, attn_implementation: str, *args: Any, **kwargs: Any) -> Kernel:
        kernel = look_up(self, attn_implementation, *args, **kwargs)
        return functools.partial(_attend, kernel, attn_implementation or "eager")

    return wrapper


def _attend(kernel: Kernel, name: str, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    recording = active_recording(module)
    if recording is not None:
        _record(recording, name, module, *args, **kwargs)
    return kernel(module, *args, **kwargs)


def _record(
    recording: Recording,
    kernel: str,
    module: Any,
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
    if kernel == "eager" and scaling is None and hasattr(module, "scale_attn_by_inverse_layer_idx"):
        # In older versions, GPT-2's eager kernel works out the scale and the causal mask itself.
        scaling = query.shape[3] ** -0.5 if module.scale_attn_weights else 1.0
        scaling /= module.layer_idx + 1 if module.scale_attn_by_inverse_layer_idx else 1
        implied = not module.is_cross_attention and query.shape[2] == key.shape[2]
    if isinstance(attention_mask, Tensor):  # Older versions leave it to the kernel to trim a mask.
        attention_mask = attention_mask[..., : key.shape[2]]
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
