"""Tiny checkpoints with random weights. Their sizes are odd, so that every kernel meets an edge."""

import math

import torch
import transformers
from safetensors.torch import load_file, save_file

from support import tokenizers

VOCAB_SIZE = 475
SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}
_ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 9}
GATED_DELTA = {
    "head_dim": 32,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 20,
    "linear_value_head_dim": 36,
}
SHARED_EXPERT = {
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
    "shared_expert_intermediate_size": 40,
}
_THREE_AXES = {
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e2,
        "mrope_section": [2, 1, 1],
        "partial_rotary_factor": 0.25,
    }
}

# Name: the model type, and what it sets beside SIZES.
TEXT_MODELS = {
    "llama": (
        "llama",
        {
            "head_dim": 20,
            "rope_parameters": {
                "rope_type": "llama3",
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 32,
            },
        },
    ),
    "qwen2": ("qwen2", {"tie_word_embeddings": True, "use_sliding_window": True, **_ALTERNATING}),
    "qwen3": (
        "qwen3",
        {
            "head_dim": 32,
            "tie_word_embeddings": True,
            "rope_parameters": {
                "rope_type": "yarn",
                "factor": 4.0,
                "original_max_position_embeddings": 128,
            },
        },
    ),
    "mistral": (
        "mistral",
        {"sliding_window": 21, "rope_parameters": {"rope_type": "dynamic", "factor": 2.0}},
    ),
    "phi3": (
        "phi3",
        {
            "num_attention_heads": 3,
            "num_key_value_heads": 3,
            "original_max_position_embeddings": 48,
            "rope_parameters": {
                "rope_type": "longrope",
                "partial_rotary_factor": 0.5,
                "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
                "long_factor": [1.0, 2.0, 3.0, 5.0, 8.0, 13.0],
            },
        },
    ),
    "gemma3": (
        "gemma3_text",
        {
            "head_dim": 48,
            "query_pre_attn_scalar": 40,
            "rope_parameters": {
                "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
                "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
            },
            **_ALTERNATING,
        },
    ),
    "qwen3_moe": (
        "qwen3_moe",
        {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "head_dim": 16},
    ),
    # Families that the builder was not written for.
    "gemma2": (
        "gemma2",
        {"head_dim": 16, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 9.0},
    ),
    "granite": (
        "granite",
        {"embedding_multiplier": 3.0, "residual_multiplier": 0.7, "logits_scaling": 1.5},
    ),
    "olmo2": ("olmo2", {}),
    "starcoder2": ("starcoder2", {}),
}
# Apart, since only some targets take them.
RECURRENT_MODELS = {
    "mamba2": (
        "mamba2",
        {"num_heads": 4, "head_dim": 36, "state_size": 18, "n_groups": 2, "chunk_size": 16},
    ),
    "qwen3_next": ("qwen3_next", GATED_DELTA | SHARED_EXPERT | {"mlp_only_layers": [2]}),
    "qwen3_5_text": ("qwen3_5_text", GATED_DELTA | _THREE_AXES),
    "qwen3_5_moe_text": ("qwen3_5_moe_text", GATED_DELTA | SHARED_EXPERT | _THREE_AXES),
}


def write_text_model(name, folder, **changes):
    model_type, settings = (TEXT_MODELS | RECURRENT_MODELS).get(name, (name, {}))
    config = transformers.AutoConfig.for_model(model_type, **(SIZES | settings | changes))
    if model_type == "mamba2":
        del config.max_position_embeddings  # as published
    model = randomized(transformers.AutoModelForCausalLM.from_config(config))
    # Some in shards, as published ones are.
    model.save_pretrained(folder, max_shard_size="60KB" if name.startswith("qwen") else "1GB")
    byte_level = name.startswith("qwen") or name not in ("llama", "mistral", "phi3")
    (tokenizers.byte_level() if byte_level else tokenizers.byte_fallback()).save_pretrained(folder)
    return folder


def edit_tensors(folder, change):
    """`change` edits the tensors of each shard in place."""
    for shard in folder.glob("*.safetensors"):
        tensors = {name: x.clone() for name, x in load_file(shard).items()}
        change(tensors)
        save_file(tensors, shard, {"format": "pt"})
    return folder


def randomized(model):
    """The default initialization leaves norms at 1 and biases at 0, which hides mistakes."""
    random = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=random)
        if name.endswith(("A_log", "dt_bias")):
            parameter.data = noise - 1.5  # slow decay, so that a fault in the state lasts
        elif parameter.ndim == 1:
            parameter.data += 0.2 * noise
            if name.endswith("model.norm.weight"):
                parameter.data[::2] -= 2  # or a tied head would echo the last token
        else:
            inputs = parameter.shape[-1] if "experts" in name else math.prod(parameter.shape[1:])
            parameter.data = 1.5 * noise / math.sqrt(inputs)
    return model.to(torch.bfloat16)
