"""Rules for the fused layouts and expert stacks of Hugging Face transformers."""

from typing import Any

from .any_package import head_dim
from .registry import Entries, Layout, Rule


def _grouped(size: int, heads: int, kv_heads: int) -> Layout:
    """All query heads, then all key heads, then all value heads."""
    return Layout((heads * size, kv_heads * size, kv_heads * size), head_dim=size)


def _head_by_head(size: int, queries: int = 1) -> Layout:
    """For each key head in turn: its queries, its key, its value."""
    return Layout((queries * size, size, size), interleaved=True, head_dim=size)


def _gpt2(m: Any) -> Entries:
    return {
        "c_attn": Layout(2 if m.is_cross_attention else 3, head_dim=m.head_dim),
        "q_attn": Layout(head_dim=m.head_dim),
    }


def _bigcode(m: Any) -> Entries:
    if m.is_cross_attention:
        return _gpt2(m)
    size = m.head_dim
    return {"c_attn": _grouped(size, m.num_heads, 1) if m.multi_query else _head_by_head(size)}


def _falcon(m: Any) -> Entries:
    if m.new_decoder_architecture or m.multi_query:
        return {"query_key_value": _head_by_head(m.head_dim, m.num_heads // m.num_kv_heads)}
    return {"query_key_value": _head_by_head(m.head_dim)}


def _latent(m: Any) -> Entries:
    """Multi-head latent attention, which many families copy from DeepSeek-V2."""
    keys, rotary, heads = m.qk_nope_head_dim, m.qk_rope_head_dim, m.num_heads
    latent = m.kv_a_proj_with_mqa and m.kv_a_proj_with_mqa.out_features - rotary
    return {
        "q_proj": Layout(head_dim=keys + rotary),
        "q_b_proj": Layout(stack=heads),
        "kv_b_proj": Layout((keys, m.v_head_dim), stack=heads),
        "kv_a_proj_with_mqa": Layout((latent, rotary) if latent and rotary else 1),
    }


def _vision(m: Any) -> Entries:
    has_thirds = m.qkv.out_features == 3 * m.qkv.in_features
    return {"qkv": Layout(3, head_dim=head_dim(m, "qkv"))} if has_thirds else {}


def _gated_queries(m: Any) -> Entries:
    return {"q_proj": Layout((m.head_dim, m.head_dim), interleaved=True, head_dim=m.head_dim)}


def _qwen3_next_delta(m: Any) -> Entries:
    per_key = m.num_v_heads // m.num_k_heads
    keys, values = m.head_k_dim, per_key * m.head_v_dim
    return {
        "in_proj_qkvz": Layout((keys, keys, values, values), interleaved=True),
        "in_proj_ba": Layout((per_key, per_key), interleaved=True),
    }


def _experts(m: Any, interleaved: bool = False) -> Entries:
    """A stack of experts. Its flags came one by one in 5.0 to 5.7, so shapes stand in for them."""
    transposed = getattr(m, "is_transposed", None)
    if transposed is None:
        transposed = m.gate_up_proj.shape[-1] == 2 * m.down_proj.shape[-2]
    interleaved = interleaved or not getattr(m, "is_concatenated", True)
    whole = Layout(transposed=transposed)
    return {
        "gate_up_proj": Layout((1, 1) if interleaved else 2, interleaved, transposed=transposed),
        "up_proj": whole,
        "down_proj": whole,
        "gate_up_proj_bias": "bias",
        "up_proj_bias": "bias",
        "down_proj_bias": "bias",
    }


def _projection_heads(m: Any) -> Entries:
    """CLIP and its kin end each tower in a plain linear layer, and name no output embeddings."""
    names = ("text_projection", "visual_projection")
    return {name: "head" for name in names if hasattr(getattr(m, name, None), "out_features")}


def _dbrx_experts(m: Any) -> Entries:
    stack = Layout(stack=m.moe_num_experts)
    return {"w1": stack, "v1": stack, "w2": Layout(stack=m.moe_num_experts, transposed=True)}


RULES: dict[str, Rule] = {
    "Conv1D": {"weight": Layout(transposed=True)},
    "DeepseekV4GroupedLinear": lambda m: {"weight": Layout(stack=m.n_groups)},
    "Gemma3MultiModalProjector": {"mm_input_projection_weight": Layout(transposed=True)},
    "FuyuModel": {"vision_embed_tokens": "input"},
    "PreTrainedModel": _projection_heads,
    # Attention
    "*GPT2Attention ImageGPTAttention": _gpt2,
    "Attention": lambda m: {"c_attn": Layout(3, head_dim=m.split_size // m.n_head)},
    "GPTBigCodeAttention": _bigcode,
    "FalconAttention": _falcon,
    "GPTNeoX*Attention": lambda m: {"query_key_value": _head_by_head(m.head_size)},
    "BloomAttention PersimmonAttention": lambda m: {"query_key_value": _head_by_head(m.head_dim)},
    "MiniMaxLightningAttention": lambda m: {"qkv_proj": _head_by_head(m.head_dim)},
    "CodeGenAttention": lambda m: {
        # Older versions keep the number in `forward`.
        "qkv_proj": Layout((m.embed_dim // getattr(m, "mp_num", 4),) * 3, interleaved=True)
    },
    "Phi3Attention Phi4MultimodalAttention ErgoAttention": lambda m: {
        "qkv_proj": _grouped(m.head_dim, m.config.num_attention_heads, m.config.num_key_value_heads)
    },
    "DbrxAttention": lambda m: {"Wqkv": _grouped(m.head_dim, m.num_heads, m.num_key_value_heads)},
    "MptAttention ModernBertAttention": lambda m: {"Wqkv": Layout(3, head_dim=m.head_dim)},
    "JetMoeAttention": lambda m: {"kv_proj": Layout(2, head_dim=m.head_dim)},
    "*VisionAttention Blip*Attention InstructBlip*Attention": _vision,
    "XLNetRelativeAttention": {
        **dict.fromkeys("qkvor", Layout(kernel=True)),
        **dict.fromkeys(("r_r_bias", "r_s_bias", "r_w_bias"), "bias"),
    },
    "*Attention *MLA": _latent,
    "Qwen3NextAttention Qwen3_5Attention Qwen3_5MoeAttention Qwen4TextAttention "
    "Qwen4ExpTextAttention Qwen4MoeTextAttention": _gated_queries,
    # Recurrent and convolutional mixers
    "Qwen3NextGatedDeltaNet": _qwen3_next_delta,
    "*GatedDeltaNet": lambda m: {"in_proj_qkv": Layout((m.key_dim, m.key_dim, m.value_dim))},
    "MambaMixer FalconMambaMixer JambaMambaMixer": {"in_proj": Layout(2)},
    "ZambaMambaMixer": {
        "in_proj": Layout((1, 1), interleaved=True),
        **dict.fromkeys(("x_proj_weight", "dt_proj_weight"), "hidden"),
        "dt_proj_bias": "bias",
        "D": "gain",
    },
    "RecurrentGemmaRglru": {
        **dict.fromkeys(("input_gate_weight", "recurrent_gate_weight"), Layout(transposed=True)),
        **dict.fromkeys(("input_gate_bias", "recurrent_gate_bias"), "bias"),
    },
    "Lfm*ShortConv": {"in_proj": Layout(3)},
    # Gated feed-forward layers
    "Phi3MLP Phi4Multimodal*MLP Glm*MLP DiaMLP Zamba2MLP MiniMaxM3VLDenseMLP": {
        "gate_up_proj": Layout(2)
    },
    "GraniteMoe*MLP GraniteMoe*MoE JetMoeMoE": {"input_linear": Layout(2)},
    "ModernBertMLP": {"Wi": Layout(2)},
    # Experts
    "*Experts *NaiveMoe": _experts,
    "GptOssExperts": lambda m: _experts(m, interleaved=True),
    "AriaGroupedExpertsGemm": {"weight": Layout(transposed=True)},
    "AriaGroupedExpertsMLP AriaExperts": {"fc1": Layout(2)},
    "InklingSharedExperts": dict.fromkeys(("gate_proj", "up_proj", "down_proj"), "hidden"),
    "*ParallelExperts": {"weight": "hidden"},
    "DbrxExpertGLU": _dbrx_experts,
    "HunYuanMoEV1Gate": {"": "router"},
    "Gemma3nTextAltUp": {"modality_router": "router"},
    "DogeCDMoE": {"router_gate": "router"},
}
