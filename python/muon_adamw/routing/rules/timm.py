"""Rules for timm's fused layouts."""

from typing import Any

from .any_package import head_dim
from .registry import Entries, Layout, Rule


def _qkv(module: Any) -> Entries:
    # timm has many classes of one name. Those with unequal, interleaved parts state a key size.
    if hasattr(module, "key_dim"):
        return {}
    parts = 2 if getattr(module, "use_global", False) else 3
    return {
        "qkv": Layout(parts, head_dim=head_dim(module, "qkv")),
        "kv": Layout(2, head_dim=head_dim(module, "kv")),
    }


def _maybe_head_first(module: Any) -> Entries:
    size = module.dim_head
    if module.head_first:
        return {"qkv": Layout((size, size, size), interleaved=True, head_dim=size)}
    return {"qkv": Layout(3, head_dim=size)}


RULES: dict[str, Rule] = {
    "Attention AttentionRope EvaAttention RelPosAttention TalkingHeadAttn XCA MHSA "
    "WindowAttention WindowAttentionGlobal WindowMultiHeadAttention ChannelAttention "
    "ChannelAttentionV2 CrossCovarianceAttn FactorAttnConvRelPosEnc LocallyGroupedAttn "
    "MaskUnitAttention MultiScaleAttention AttentionPool2d RotAttentionPool2d": _qkv,
    "Attention2d AttentionCl": _maybe_head_first,
    "GluMlp": {"fc1": Layout(2)},
}
