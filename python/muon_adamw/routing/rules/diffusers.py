"""Rules for the output layers and fused layouts of Hugging Face diffusers."""

from typing import Any

from .any_package import last_layers
from .registry import Entries, Layout, Rule

_OUTPUT_LAYERS = last_layers("conv_out", "proj_out", "proj_out_2", "audio_proj_out")
_CONTROL_OUTPUTS = (
    "controlnet_down_blocks",
    "controlnet_mid_block",
    "controlnet_blocks",
    "controlnet_single_blocks",
)


def _model(m: Any) -> Entries:
    # The transformers inside a U-Net are models too, but theirs add back into its stream.
    is_inner = getattr(m, "is_input_continuous", False) or "TransformerTemporal" in type(m).__name__
    return {"proj_out": "hidden"} if is_inner else {**_OUTPUT_LAYERS(m), "conv_in": "input"}


def _modulation(parts: int, name: str = "linear") -> Rule:
    """One linear layer that gives each of the shifts, scales and gates of a block."""
    return {name: Layout(parts)}


def _attention(m: Any) -> Entries:
    queries, keys = m.inner_dim, m.inner_kv_dim
    alone, size = Layout(head_dim=queries // m.heads), queries // m.heads
    fused = Layout((queries, keys, keys), head_dim=size)
    if m.to_q.out_features != queries or queries % m.heads or keys % size:
        return {}
    return {
        **dict.fromkeys(("to_q", "to_k", "to_v"), alone),
        "to_qkv": fused,
        "to_kv": Layout(2, head_dim=size),
        "to_out": "hidden",
    }


RULES: dict[str, Rule] = {
    "ModelMixin": _model,
    "Autoencoder* VQModel": {"quant_conv": "hidden", "post_quant_conv": "hidden"},
    "Encoder": {"conv_in": "input", "conv_out": "hidden"},
    "*Decoder *Decoder[123][Dd]": last_layers("conv_out"),
    "*FinalLayer": last_layers("linear"),
    "*ControlNet*Model": dict.fromkeys(_CONTROL_OUTPUTS, "head"),
    "ResnetBlock2D TimestepEmbedding PixArtAlphaTextProjection": {"": "hidden"},
    "*TransformerBlock": {"": "hidden", "scale_shift_table": "bias"},
    "ResnetBlock2D": lambda m: (
        {"time_emb_proj": Layout(2)} if m.time_embedding_norm == "scale_shift" else {}
    ),
    "Attention": _attention,
    "GEGLU SwiGLU": {"proj": Layout(2)},
    "AdaLayerNorm AdaGroupNorm AdaLayerNormContinuous CogView4AdaLayerNormContinuous "
    "HunyuanVideoAdaNorm": _modulation(2),
    "*AdaLayerNormZeroSingle": _modulation(3),
    "LuminaRMSNormZero": _modulation(4),
    "AdaLayerNormZero AdaLayerNormSingle CogVideoXLayerNormZero "
    "HunyuanVideoTokenReplaceAdaLayerNormZero": _modulation(6),
    "SD35AdaLayerNormZeroX": _modulation(9),
    "CogView3PlusAdaLayerNormZeroTextImage CogView4AdaLayerNormZero": _modulation(12),
    "CosmosAdaLayerNorm": _modulation(2, "linear_2"),
    "CosmosAdaLayerNormZero": _modulation(3, "linear_2"),
    "DiTTransformer2DModel": _modulation(2, "proj_out_1"),
    "*Transformer[23]DModel": {"scale_shift_table": "bias"},
}
