"""The layouts of transformers' attention modules, and the ones that must be refused."""

from typing import Any

from torch import nn

from ..routing.rules import Layout, rules_for
from .layout import HeadRows, QKLayout, outputs

_SEPARATE_PROJECTIONS = (("q_proj", "k_proj"), ("query", "key"), ("q", "k"))
_HEAD_DIM_NAMES = ("head_dim", "head_size", "attention_head_size", "key_value_proj_dim")
# Parts known to sit before the projections, or away from queries and keys.
_HARMLESS_PARTS = {
    *("q_a_layernorm", "kv_a_layernorm", "rotary_emb", "sinks", "relative_attention_bias"),
    *("v_norm", "attn_sub_norm", "inner_attn_ln", "LayerNorm"),
}


def layout_of(attention: Any) -> QKLayout:
    _check_logits_follow_projections(attention)
    parts = dict(attention.named_children())
    if "kv_b_proj" in parts and hasattr(attention, "qk_nope_head_dim"):
        return QKLayout.latent(
            parts.get("q_b_proj") or parts["q_proj"],
            parts["kv_b_proj"],
            content_dim=attention.qk_nope_head_dim,
            rotary_dim=attention.qk_rope_head_dim,
        )
    head_dim = next(
        (getattr(attention, name) for name in _HEAD_DIM_NAMES if hasattr(attention, name)), 0
    )
    for query, key in _SEPARATE_PROJECTIONS:
        if head_dim and query in parts and key in parts:
            return QKLayout.separate(parts[query], parts[key], head_dim=head_dim)
    if "q_attn" in parts:  # GPT-2's cross-attention: c_attn holds keys, then values.
        rows = (HeadRows(parts[name], 0, head_dim, head_dim, 0.5) for name in ("q_attn", "c_attn"))
        return QKLayout(attention.num_heads, head_dim, tuple(rows))
    # Routing's rules know how each family packs its fused projection.
    for rule in reversed(rules_for(type(attention))):
        for name, entry in rule.entries(attention).items():
            if isinstance(entry, Layout) and (layout := _fused(parts.get(name), entry)):
                return layout
    raise ValueError("the rows of its queries and keys are not known")


def _fused(projection: nn.Module | None, entry: Layout) -> QKLayout | None:
    """The layout of a projection in three parts: queries, keys and values."""
    sizes = (1,) * entry.parts if isinstance(entry.parts, int) else entry.parts
    if projection is None or entry.head_dim is None or len(sizes) != 3:
        return None
    if entry.interleaved and len(set(sizes)) > 1:
        return None  # Queries grouped around their key, as in Falcon, have no single stride.
    heads = outputs(projection) * sizes[0] // sum(sizes) // entry.head_dim
    return QKLayout.fused(
        projection, heads=heads, head_dim=entry.head_dim, interleaved=entry.interleaved
    )


def _check_logits_follow_projections(attention: Any) -> None:
    """Clipping is right only if scaling a projection's rows scales the logits alike."""
    config: Any = getattr(attention, "config", None)
    if getattr(config, "clip_qkv", None) is not None:
        raise ValueError("it clamps queries and keys (clip_qkv), so logits do not follow weights")
    if getattr(config, "reorder_and_upcast_attn", False) and config._attn_implementation == "eager":
        raise ValueError(
            'reorder_and_upcast_attn hides its logits; load it with attn_implementation="sdpa"'
        )
    parts = [*attention.named_children(), *attention.named_parameters(recurse=False)]
    for name, part in parts:
        if name in _HARMLESS_PARTS or isinstance(part, nn.Dropout | nn.Identity):
            continue
        if name.startswith(("q", "k")) and "norm" in type(part).__name__.lower():
            raise ValueError(
                f"it normalises its queries or keys (`{name}`), which undoes any rescaling of "
                "their weights; QK-norm already holds logits down, so it needs no QK-Clip"
            )
        if not _is_linear(part):
            raise ValueError(f"its `{name}` may stand between the projections and the logits")


def _is_linear(part: object) -> bool:
    """A linear map, or an adapter around one."""
    return isinstance(getattr(part, "base_layer", part), nn.Linear) or hasattr(part, "nf")
