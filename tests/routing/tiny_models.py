"""Real transformers architectures at toy size."""

import torch
import transformers

WIDTH, HEADS, HEAD_DIM, INNER, VOCABULARY, EXPERTS = 48, 4, 12, 20, 50, 4

_COMMON = {
    "hidden_size": WIDTH,
    "num_attention_heads": HEADS,
    "num_hidden_layers": 1,
    "vocab_size": VOCABULARY,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_LLAMA = {"intermediate_size": INNER, "num_key_value_heads": 2}
_EXPERTS = {**_LLAMA, "num_local_experts": EXPERTS, "num_experts_per_tok": 2, "head_dim": HEAD_DIM}
_SPECIFIC = {
    "llama": _LLAMA,
    "phi3": _LLAMA,
    "bert": {"intermediate_size": INNER},
    "gpt_neox": {"intermediate_size": INNER},
    "codegen": {"rotary_dim": 4, "num_attention_heads": 8},
    "mixtral": _EXPERTS,
    "gpt_oss": _EXPERTS,
    "llama4_text": {**_EXPERTS, "intermediate_size_mlp": INNER},
    "qwen3_moe": {
        **_LLAMA,
        "num_experts": EXPERTS,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": INNER,
    },
    "dbrx": {
        "d_model": WIDTH,
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": INNER, "moe_num_experts": EXPERTS},
    },
    "deepseek_v3": {
        "num_key_value_heads": HEADS,
        "moe_intermediate_size": INNER,
        "n_routed_experts": EXPERTS,
        "num_experts_per_tok": 2,
        "n_group": 1,
        "topk_group": 1,
        "first_k_dense_replace": 0,
        "q_lora_rank": 14,
        "kv_lora_rank": 10,
        "qk_nope_head_dim": 8,
        "qk_rope_head_dim": 4,
        "v_head_dim": 6,
    },
}


def tiny(model_type, auto_class="AutoModelForCausalLM", **options):
    torch.manual_seed(0)
    settings = {**_COMMON, **_SPECIFIC.get(model_type, {}), **options}
    config = transformers.AutoConfig.for_model(model_type, **settings)
    return getattr(transformers, auto_class).from_config(config)


def tokens():
    return torch.randint(3, VOCABULARY, (2, 9), generator=torch.Generator().manual_seed(1))
