"""Config keys that make a tiny model of each architecture use all that is particular to it."""

_SLIDING = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts_per_tok": 2}
TREE = {
    "llama": {},
    "qwen2": {},
    "qwen3": {},
    "mistral": {"sliding_window": 4},
    "ministral3": {  # it scales its queries from position 16 on
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 128.0,
            "original_max_position_embeddings": 16,
            "llama_4_scaling_beta": 0.1,
        }
    },
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gemma2": _SLIDING | {"final_logit_softcapping": 2.0, "attn_logit_softcapping": 0.5},
    "gemma3_text": _SLIDING,
    "smollm3": {"no_rope_layers": [1, 0]},
    "phi3": {"partial_rotary_factor": 0.5},
    "olmo2": {},
    "granite": {"logits_scaling": 2.0, "residual_multiplier": 0.7, "embedding_multiplier": 3.0},
    "qwen3_moe": _EXPERTS | {"num_experts": 4, "moe_intermediate_size": 32},
    "gpt_oss": _SLIDING | _EXPERTS | {"num_local_experts": 4},
}
PADDED = {
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
    },
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "mamba": {},
    "bloom": {},
}
ARCHITECTURES = TREE | PADDED
LONGROPE = {
    "original_max_position_embeddings": 32,
    "rope_parameters": {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4},
}
"""A Phi 3 with these encodes all its positions anew once it has 33 tokens."""
