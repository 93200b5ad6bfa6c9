"""Each head's largest attention logit, found a block of queries at a time."""

import math

import torch
from torch import Tensor

# Additive masks say "never" with -inf, the dtype's minimum, -1e9 or -1e4.
_MASKED_AT_OR_BELOW = -1000.0
# (most queries, most logits) in a block: cache-sized on a CPU, launch-sized elsewhere.
_CPU_BLOCK = (64, 1 << 19)
_ACCELERATOR_BLOCK = (512, 1 << 26)


# An operator, so that torch.compile calls it as it is instead of unrolling the loops.
@torch.library.custom_op("muon_adamw::update_max_logits", mutates_args=["largest"])
def update_max_logits(
    largest: Tensor,
    query: Tensor,
    key: Tensor,
    scale: float,
    mask: Tensor | None,
    documents: Tensor | None,
    before: int | None,
    after: int | None,
) -> None:
    """Update `largest` (heads,) with the largest logits of `query` against `key`.

    Both are (batch, heads, positions, head_dim); `key` may have fewer heads. Query i sees the keys
    from i - `before` to i + `after` (None: no limit) that `mask` allows and that have its number
    in `documents` (batch, positions).
    """
    batch, heads, queries, _ = query.shape
    keys = key.shape[2]
    if query.numel() == 0 or key.numel() == 0:
        return
    on_cpu = query.device.type == "cpu"
    most_rows, most_logits = _CPU_BLOCK if on_cpu else _ACCELERATOR_BLOCK
    rows = max(1, min(most_rows, queries, most_logits // (heads * keys)))
    samples = max(1, most_logits // (heads * keys * rows))
    # Most CPUs only emulate half-precision products.
    dtype = torch.promote_types(query.dtype, torch.float32) if on_cpu else query.dtype
    if mask is not None:
        mask = mask[(None,) * (4 - mask.ndim)].expand(batch, -1, queries, keys)

    found = torch.full_like(largest, -math.inf, device=query.device)
    with torch.autocast(query.device.type, enabled=False):
        for part in _blocks(batch, samples):
            part_keys = key[part].to(dtype).contiguous()
            for query_block in _blocks(queries, rows):
                first = 0 if before is None else max(0, query_block.start - before)
                stop = keys if after is None else min(keys, query_block.stop + after)
                if mask is not None and on_cpu:  # Elsewhere, looking would wait for the device.
                    first, stop = _visible_span(mask[part, :, query_block], first, stop)
                if first >= stop:
                    continue
                seen = slice(first, stop)
                logits = _products(
                    query[part, :, query_block].to(dtype) * scale, part_keys[:, :, seen]
                )
                _hide_outside_band(logits, query_block.start - first, before, after)
                if mask is not None:
                    logits.masked_fill_(_hidden_by(mask[part, :, query_block, seen]), -math.inf)
                if documents is not None:
                    apart = (
                        documents[part, None, query_block, None]
                        != documents[part, None, None, seen]
                    )
                    logits.masked_fill_(apart, -math.inf)
                found = torch.maximum(found, logits.flatten(2).amax(2).amax(0))
    # A pass that overflowed gives no factor to scale by: γ would be zero or NaN.
    found = found.nan_to_num(-math.inf, -math.inf, -math.inf).to(largest.device)
    torch.maximum(largest, found, out=largest)


def _blocks(length: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, length)) for start in range(0, length, size)]


def _visible_span(mask: Tensor, first: int, stop: int) -> tuple[int, int]:
    """Narrow a range of keys to those that some query sees: half of them, under a causal mask."""
    visible = _hidden_by(mask.amax((0, 1, 2))).logical_not().nonzero()
    if len(visible) == 0:
        return first, first
    return max(first, int(visible[0])), min(stop, int(visible[-1]) + 1)


def _products(query: Tensor, key: Tensor) -> Tensor:
    """Query heads that share a key head are stacked, so that keys are never repeated."""
    batch, heads, rows, head_dim = query.shape
    stacked = query.reshape(batch, key.shape[1], -1, head_dim)
    return (stacked @ key.mT).view(batch, heads, rows, -1)


def _hide_outside_band(
    logits: Tensor, diagonal: int, before: int | None, after: int | None
) -> None:
    """Row 0's own position is column `diagonal`. Only the block's two ends can leave the band."""
    rows = logits.shape[2]
    if after is not None:
        start = max(0, diagonal + after + 1)
        end = logits[..., start:]
        end.masked_fill_(_all_true(end).triu(diagonal + after + 1 - start), -math.inf)
    if before is not None:
        end = logits[..., : max(0, diagonal - before + rows)]
        end.masked_fill_(_all_true(end).tril(diagonal - before - 1), -math.inf)


def _all_true(logits: Tensor) -> Tensor:
    return logits.new_ones(logits.shape[2:], dtype=torch.bool)


def _hidden_by(mask: Tensor) -> Tensor:
    return mask <= _MASKED_AT_OR_BELOW if mask.is_floating_point() else mask.logical_not()
