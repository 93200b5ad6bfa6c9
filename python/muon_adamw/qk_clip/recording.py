"""The running maxima that a watched attention module carries, and the call that feeds them."""

import math

import torch
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask, create_mask

from .layout import QKLayout
from .logits import update_max_logits

# A plain attribute and not a buffer: it stays out of checkpoints and of DDP's broadcasts.
ATTRIBUTE = "_qk_clip_recording"
_FLEX_MASK_ROWS = 512


class Recording:
    """One layer's largest logit per head since the last clip; -inf where there was none."""

    def __init__(self, name: str, layout: QKLayout) -> None:
        self.name = name
        self.layout = layout
        weight = layout.parameters()[0]
        device = "cpu" if weight.is_meta else weight.device
        self.largest = torch.full((layout.heads,), -math.inf, dtype=torch.float32, device=device)
        self.is_watched = True

    def __getstate__(self) -> dict[str, object]:
        """A copy of a model is not watched, unless its `QKClip` is copied with it."""
        return vars(self) | {"is_watched": False}

    def add(
        self,
        query: Tensor,
        key: Tensor,
        *,
        scale: float | None,
        mask: Tensor | BlockMask | None,
        documents: Tensor | None = None,
        before: int | None = None,
        after: int | None = None,
    ) -> None:
        """Take in one pass. `update_max_logits` explains the arguments."""
        self._check_shapes(query, key)
        if self.largest.is_cpu and not query.is_cpu:  # The model has moved since.
            self.largest = self.largest.to(query.device)
        if isinstance(mask, BlockMask):
            for start in range(0, query.shape[2], _FLEX_MASK_ROWS):
                rows = query[:, :, start : start + _FLEX_MASK_ROWS]
                self.add(rows, key, scale=scale, mask=_dense_rows(mask, start, rows, key))
            return
        scale = query.shape[3] ** -0.5 if scale is None else scale
        mask = None if mask is None else mask.detach()
        # Learned queries may come once for the whole batch.
        query = query.detach().expand(key.shape[0], -1, -1, -1)
        update_max_logits(self.largest, query, key.detach(), scale, mask, documents, before, after)

    def _check_shapes(self, query: Tensor, key: Tensor) -> None:
        heads, head_dim = self.layout.heads, self.layout.head_dim
        if not (
            query.ndim == key.ndim == 4
            and query.shape[1] == heads
            and query.shape[3] == key.shape[3] == head_dim
            and (heads % key.shape[1] == 0 if self.layout.shared_keys else key.shape[1] == heads)
        ):
            raise ValueError(
                f"QKClip cannot clip {self.name!r}: its layout promises queries and keys of shape "
                f"(batch, {heads}, positions, {head_dim}), but they are {tuple(query.shape)} and "
                f"{tuple(key.shape)}. Check the order of the axes and the layout. Heads split by "
                "tensor parallelism are not supported."
            )


def recording_of(attention: nn.Module) -> Recording | None:
    """The module's recording, if a `QKClip` watches it."""
    recording: Recording | None = getattr(attention, ATTRIBUTE, None)
    return recording if recording is not None and recording.is_watched else None


def active_recording(attention: nn.Module) -> Recording | None:
    """The module's recording, if it is watched and this is a training pass."""
    return recording_of(attention) if attention.training and torch.is_grad_enabled() else None


def record_logits(
    attention: nn.Module,
    query: Tensor,
    key: Tensor,
    *,
    attn_mask: Tensor | BlockMask | None = None,
    is_causal: bool = False,
    scale: float | None = None,
) -> None:
    """Show `QKClip` the queries and keys of your own attention module, from its `forward`.

    The arguments are those of `scaled_dot_product_attention`: tensors of shape (batch, heads,
    positions, head_dim) after any rotary embedding, and a mask that is True where a query may
    look, additive, or FlexAttention's. Keys may be grouped. The call does nothing unless a
    `QKClip` watches `attention` and this is a training pass.
    """
    recording = active_recording(attention)
    if recording is None:
        return
    if is_causal and isinstance(attn_mask, BlockMask):
        raise ValueError("a BlockMask is the whole mask: leave out is_causal")
    recording.add(query, key, scale=scale, mask=attn_mask, after=0 if is_causal else None)


def _dense_rows(mask: BlockMask, start: int, query: Tensor, key: Tensor) -> Tensor:
    return create_mask(
        lambda sample, head, row, column: mask.mask_mod(sample, head, row + start, column),
        *(key.shape[0], mask.shape[1], query.shape[2], key.shape[2]),
        device=query.device,
    )
