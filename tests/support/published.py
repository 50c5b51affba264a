"""The shapes of some published models, for the memory plan. They are built on the meta device."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText


def _text(layers, hidden, mlp, heads, kv_heads, head_dim, vocab_size, **more):
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": mlp, "vocab_size": vocab_size}
    return sizes | {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": head_dim} | more


def _every(period, layers, other):
    return [other if (index + 1) % period else "full_attention" for index in range(layers)]


_QWEN_TOWER = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "num_heads": 16, "out_hidden_size": 2560}
_SIGLIP = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16}
_DELTA_NET = {"linear_num_key_heads": 16, "mamba_ssm_dtype": "float32", "max_position_embeddings": 262_144}
_NEMOTRON = _text(56, 4480, 15680, 40, 8, 128, 131_072, mamba_num_heads=128, mamba_head_dim=80, n_groups=8)
del _NEMOTRON["num_hidden_layers"]
_LFM2_LAYERS = ["full_attention" if index in (2, 5, 8, 10, 12, 14) else "conv" for index in range(16)]

PUBLISHED = {
    "qwen3.5-4b": {
        "model_type": "qwen3_5",
        "text_config": _text(32, 2560, 9216, 16, 4, 256, 248_320, linear_num_value_heads=32, **_DELTA_NET),
        "vision_config": _QWEN_TOWER,
        "tie_word_embeddings": True,
    },
    "qwen3.5-27b": {
        "model_type": "qwen3_5",
        "text_config": _text(64, 5120, 17408, 24, 4, 256, 248_320, linear_num_value_heads=48, **_DELTA_NET),
        "vision_config": _QWEN_TOWER | {"out_hidden_size": 5120},
    },
    "nemotron-nano-9b": {
        "model_type": "nemotron_h",
        "hybrid_override_pattern": "M-M-M-MM-M-M-M*-M-M-M*-M-M-M-M*-M-M-M-M*-M-MM-M-M-M-M-M-",
        **_NEMOTRON,
    },
    "lfm2-1.2b": {
        "model_type": "lfm2",
        **_text(16, 2048, 12288, 32, 8, 64, 65_536, layer_types=_LFM2_LAYERS, conv_dim=2048),
        "block_dim": 2048,
        "block_ff_dim": 12288,
    },
    "gemma3-4b": {
        "model_type": "gemma3",
        "text_config": _text(34, 2560, 10240, 8, 4, 256, 262_208, sliding_window=1024),
        "vision_config": _SIGLIP | {"image_size": 896, "patch_size": 14, "vision_use_head": False},
    },
    "gemma4-e2b": {
        "model_type": "gemma4_text",
        **_text(35, 1536, 6144, 8, 1, 256, 262_144, layer_types=_every(5, 35, "sliding_attention"), sliding_window=512),
        "num_kv_shared_layers": 20,
        "use_double_wide_mlp": True,
    },
    "gemma4-31b": {
        "model_type": "gemma4_text",
        **_text(60, 5376, 21504, 32, 16, 256, 262_144, layer_types=_every(6, 60, "sliding_attention")),
        "sliding_window": 1024,
        "num_global_key_value_heads": 4,
        "attention_k_eq_v": True,
        "hidden_size_per_layer_input": 0,
    },
    "gpt-oss-20b": {"model_type": "gpt_oss", **_text(24, 2880, 2880, 64, 8, 64, 201_088, num_local_experts=32)},
    "qwen3-30b-a3b": {
        "model_type": "qwen3_moe",
        **_text(48, 2048, 6144, 32, 4, 128, 151_936, num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768),
    },
}


def published_config(name):
    return AutoConfig.for_model(**PUBLISHED[name])


def on_meta(config, dtype=torch.bfloat16):
    auto = AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM
    with torch.device("meta"):
        return auto.from_config(config, dtype=dtype)
