"""Shrinks the default config of each of transformers' decoder types."""

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

VOCAB_SIZE, LAYERS = 320, 4

# transformers lists these as causal. They are halves of encoder-decoders, masked encoders, or not
# for text.
_NOT_DECODERS = """
    bart bert bert-generation big_bird bigbird_pegasus blenderbot blenderbot-small blt camembert
    cpmant data2vec-text electra emu3 ernie fuyu gemma3 gemma3n gemma4 gemma4_assistant
    gemma4_unified gemma4_unified_assistant git got_ocr2 gpt-sw3 llama4 marian mbart megatron-bert
    mllama moshi moss_transcribe_diarize musicgen musicgen_melody mvp pegasus phi4_multimodal
    plbart prophetnet qwen3_5 qwen3_5_moe qwen4 qwen4_exp qwen4_moe dots3_note reformer rembert
    roberta roberta-prelayernorm roc_bert roformer trocr whisper xlm xlm-roberta xlm-roberta-xl
    xlnet xmod
"""


def decoder_types():
    others = _NOT_DECODERS.split()
    return [kind for kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if kind not in others]


def small_config(kind, width):
    default = transformers.AutoConfig.for_model(kind).to_dict()
    changes = {name: size for name, size in _sizes(width).items() if default.get(name)}
    if "kv_lora_rank" in changes:  # latent attention has as many KV heads as heads
        changes["num_key_value_heads"] = 4
        changes.pop("head_dim", None)
    if len(layer_types := list(dict.fromkeys(default.get("layer_types") or ()))) > 1:
        changes["layer_types"] = (layer_types * LAYERS)[:LAYERS]  # so that each of them is met
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    changes |= {name: token for name, token in tokens.items() if default.get(name) is not None}
    return transformers.AutoConfig.for_model(kind, **(changes | _peculiar(width).get(kind, {})))


def _sizes(width):
    """The general rule: a size for each name that configs give it."""
    head = width // 4
    groups = [
        (
            width,
            "hidden_size n_embd d_model word_embed_proj_dim embedding_dim attention_hidden_size "
            "lru_width",
        ),
        (
            2 * width,
            "intermediate_size ffn_dim n_inner dff ffn_hidden_size intermediate_size_mlp "
            "block_ff_dim dense_intermediate_size mlp_intermediate_size "
            "prefix_dense_intermediate_size first_dense_intermediate_size",
        ),
        (
            32,
            "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
            "expert_ffn_hidden_size moe_shared_expert_intermediate_size kv_lora_rank "
            "q_lora_rank o_lora_rank",
        ),
        (LAYERS, "num_hidden_layers n_layer n_layers num_layers"),
        (
            4,
            "num_attention_heads n_head n_heads num_heads attention_heads "
            "linear_num_value_heads linear_num_heads",
        ),
        (
            2,
            "num_key_value_heads num_experts_per_tok moe_k moe_topk top_k_experts "
            "linear_num_key_heads n_group num_global_key_value_heads index_n_heads "
            "index_num_heads indexer_n_heads",
        ),
        (1, "topk_group first_k_dense_replace num_dense_layers mamba_n_groups n_groups"),
        (
            8,
            "num_experts num_local_experts n_routed_experts moe_num_experts "
            "hidden_size_per_layer_input hc_lowrank index_topk indexer_budget zero_expert_num",
        ),
        (
            head,
            "head_dim kv_channels v_head_dim linear_key_head_dim linear_value_head_dim "
            "linear_head_dim index_head_dim indexer_head_dim qk_nope_head_dim",
        ),
        (head // 2, "qk_rope_head_dim rotary_dim"),
        (
            16,
            "state_size mamba_d_state ssm_state_size chunk_size mamba_chunk_size "
            "attention_chunk_size",
        ),
        (12, "sliding_window sliding_window_size window_size attention_window_size"),
        (256, "max_position_embeddings n_positions max_seq_len"),
        (VOCAB_SIZE, "vocab_size unpadded_vocab_size vocab_size_per_layer_input"),
    ]
    return {name: size for size, names in groups for name in names.split()}


def _peculiar(width):
    """What the general rule gets wrong, by type."""
    head = {"head_dim": width // 4}
    mamba = {"mamba_n_heads": 8, "mamba_d_head": width // 4}
    shared_keys = {
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    }
    shared_block = {"layers_block_type": ["linear_attention", "hybrid"] * 2}
    shared_block |= {"attention_hidden_size": 2 * width, "attention_head_dim": width // 2}
    three_axes = {"rope_type": "default", "rope_theta": 1e4}
    three_axes |= {"mrope_section": [width // 32, width // 32, width // 16]}
    return {
        "bailing_hybrid": {"num_expert_group": 2, "num_experts_per_token": 2},
        "bamba": mamba | {"attn_layer_indices": [1, 3]},
        "cohere_compass_text": {"rope_parameters": {"full_attention": three_axes}},
        "dbrx": {
            "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 2.0},
            "ffn_config": {"hidden_size": width, "ffn_hidden_size": 32, "moe_top_k": 2},
        },
        "deepseek_v2": {"num_experts_per_tok": 2},
        "dots1": {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2},
        "falcon_h1": mamba | {"mamba_d_ssm": 2 * width},
        "granitemoehybrid": mamba | {"layer_types": ["linear_attention", "full_attention"] * 2},
        "gemma3n_text": shared_keys | {"activation_sparsity_pattern": [0.95, 0.95, 0.0, 0.0]},
        "gemma4_text": shared_keys | {"global_head_dim": width // 2},
        "gemma4_unified_text": {"global_head_dim": width // 2},
        "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
        "hunyuan_v1_dense": head,
        "hunyuan_v1_moe": head,
        "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
        "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
        "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
        "longcat_flash": {"head_dim": width // 8, "num_layers": 2},  # each has two attentions
        "mamba2": {"num_heads": 8},
        "ministral": head,
        "nemotron": {"num_key_value_heads": 2},
        "nemotron_h": {"mamba_num_heads": 8, "mamba_head_dim": width // 4},
        "zamba": shared_block | {"mamba_dt_rank": 8, "use_mamba_kernels": False},
        "zamba2": shared_block | {"adapter_rank": 8, "use_mamba_kernels": False},
        "zaya": {"num_experts_per_tok": 1},
    }
