"""GGUF files, written by the gguf library with the names and layouts of llama.cpp's converter."""

import json

import gguf
import torch
import transformers

from support.adapters import load_base

_ARCHITECTURES = {
    "qwen3_moe": "qwen3moe",
    "gemma3_text": "gemma3",
    "qwen3_5_text": "qwen35",
}


def write_gguf(source, file, kind="F32", **metadata):
    """`metadata` has more keys, or other values. `kind` is for the matrices that can take it."""
    model = load_base(source)
    name = _ARCHITECTURES.get(model.config.model_type, model.config.model_type)
    stated = {f"{name}.{key}": value for key, value in _settings(model).items()}
    metadata = stated | _tokenizer(source) | metadata
    writer = gguf.GGUFWriter(file, metadata.pop("general.architecture", name))
    for key, value in metadata.items():
        if value is not None:
            kinds = {int: gguf.GGUFValueType.UINT32}
            writer.add_key_value(
                key, value, kinds.get(type(value)) or gguf.GGUFValueType.get_type(value)
            )
    for key, tensor in _tensors(model, name):
        rounds = tensor.ndim > 1 and tensor.shape[-1] % 32 == 0 and "gate_inp" not in key
        stored_as = gguf.GGMLQuantizationType[kind if rounds else "F32"]
        data = gguf.quantize(tensor.detach().contiguous().numpy(), stored_as)
        writer.add_tensor(key, data, raw_dtype=stored_as)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return model


def _settings(model):
    config = model.config
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    head_dim = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
    settings = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": head_dim,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "attention.sliding_window": getattr(config, "sliding_window", None),
        "rope.dimension_count": int(head_dim * rope.get("partial_rotary_factor", 1)),
        "rope.freq_base": float(rope["rope_theta"]),
        "rope.scaling.original_context_length": rope.get("original_max_position_embeddings"),
        "expert_count": getattr(config, "num_experts", None),
        "expert_used_count": getattr(config, "num_experts_per_tok", None),
        "expert_feed_forward_length": getattr(config, "moe_intermediate_size", None),
    }
    if rope["rope_type"] in ("linear", "yarn"):
        settings |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
    if rope["rope_type"] == "longrope":
        settings["rope.scaling.attn_factor"] = model.model.rotary_emb.attention_scaling
    if config.model_type == "qwen3_5_text":
        settings |= {
            "ssm.conv_kernel": config.linear_conv_kernel_dim,
            "ssm.state_size": config.linear_key_head_dim,
            "ssm.group_count": config.linear_num_key_heads,
            "ssm.time_step_rank": config.linear_num_value_heads,
            "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
            "full_attention_interval": 4,  # the converter's default, which the list goes before
            "attention.recurrent_layers": [x == "linear_attention" for x in config.layer_types],
            "rope.dimension_sections": [*rope["mrope_section"], 0],
        }
    return settings


def _tokenizer(source):
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    size = transformers.AutoConfig.from_pretrained(source).vocab_size
    tokens = [x or f"[PAD{i}]" for i, x in enumerate(tokenizer.convert_ids_to_tokens(range(size)))]
    saved = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    added = tokenizer.added_tokens_decoder
    types = [(3 if added[i].special else 4) if i in added else 1 for i in range(size)]
    return {
        "tokenizer.ggml.model": "llama" if saved["byte_fallback"] else "gpt2",
        "tokenizer.ggml.pre": "default" if saved["byte_fallback"] else "qwen2",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": types,
        "tokenizer.ggml.merges": [" ".join(pair) for pair in saved["merges"]],
        "tokenizer.ggml.bos_token_id": tokenizer.bos_token_id,
        "tokenizer.ggml.eos_token_id": tokenizer.eos_token_id,
        "tokenizer.chat_template": tokenizer.chat_template,
    }


def _tensors(model, architecture):
    config = model.config
    kind = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(kind, config.num_hidden_layers)
    for name, tensor in model.named_parameters():
        layer = "blk." + "".join(filter(str.isdigit, name.split(".")[2:3]))
        if name.endswith("experts.gate_up_proj"):
            keys = (f"{layer}.ffn_{part}_exps.weight" for part in ("gate", "up"))
            yield from zip(keys, tensor.chunk(2, dim=1), strict=True)
            continue
        if "layers.0.linear_attn.in_proj" in name:  # joined in pairs, as newer files have them
            pairs = {"qkv": ("z", "attn_qkv_gate"), "b": ("a", "ssm_beta_alpha")}
            stem, _, part = name.removesuffix(".weight").rpartition("_")
            if part in pairs:
                second = model.get_parameter(f"{stem}_{pairs[part][0]}.weight")
                yield f"{layer}.{pairs[part][1]}.weight", torch.cat([tensor, second])
            continue
        if architecture == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
            halves = tensor.view(-1, 2, config.head_dim // 2, tensor.shape[1])
            tensor = halves.transpose(1, 2).reshape(tensor.shape)
        if architecture in ("gemma3", "qwen35") and name.endswith("norm.weight"):
            tensor = tensor + ("linear_attn" not in name)
        tensor = -tensor.exp() if name.endswith("A_log") else tensor.squeeze()
        name = name.replace("dt_bias", "dt_proj.bias")
        name = name.replace("experts.down_proj", "experts.down_proj.weight")
        yield names.get_name(name, try_suffixes=(".weight", ".bias")), tensor
    rope = config.rope_parameters
    if rope.get("rope_type") == "llama3":
        scaled = model.model.rotary_emb.inv_freq
        yield (
            "rope_freqs.weight",
            rope["rope_theta"] ** -(torch.arange(len(scaled)) / len(scaled)) / scaled,
        )
    if rope.get("rope_type") == "longrope":
        for span in ("long", "short"):
            yield f"rope_factors_{span}.weight", torch.tensor(rope[f"{span}_factor"])
