"""A GGUF file's config. transformers' reader passes over some of what a file states, and would
then compute another model than llama.cpp does. Each such thing is applied here, or refused."""

import copy
from typing import Any

import torch
import transformers
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from aotpack.builder.errors import BuildError, UnsupportedModelError
from aotpack.builder.source.gguf.file import GgufFile

_LLAMA3_DIVISORS = "rope_freqs.weight"
_LONG_ROPE = {f"{kind}_factor": f"rope_factors_{kind}.weight" for kind in ("long", "short")}
APPLIED_TENSORS = (_LLAMA3_DIVISORS, *_LONG_ROPE.values())

_USUAL_KEYS = {
    *("context_length", "block_count", "embedding_length", "feed_forward_length", "vocab_size"),
    *("attention.head_count", "attention.head_count_kv", "attention.layer_norm_rms_epsilon"),
    *("attention.key_length", "attention.value_length", "rope.dimension_count", "rope.freq_base"),
    *("rope.scaling.type", "rope.scaling.factor", "rope.scaling.original_context_length"),
    "rope.scaling.finetuned",
}
_EXPERTS = {"expert_count", "expert_used_count", "expert_feed_forward_length"}
_QWEN35 = {
    *("ssm.conv_kernel", "ssm.state_size", "ssm.group_count", "ssm.time_step_rank"),
    *("ssm.inner_size", "full_attention_interval", "rope.dimension_sections"),
    *("attention.recurrent_layers", "nextn_predict_layers"),
}
# Each architecture's own keys.
_ARCHITECTURES = {
    "llama": set(),
    "qwen2": set(),
    "qwen3": set(),
    "qwen3moe": _EXPERTS,
    "qwen35": _QWEN35,
    "qwen35moe": _QWEN35 | _EXPERTS | {"expert_shared_feed_forward_length"},
    "gemma3": {"attention.sliding_window", "rope.freq_base_swa"},
    "phi3": {"attention.sliding_window", "rope.scaling.attn_factor"},
}
_GEMMA3_27B_LAYERS = 62
_ADVICE = "Build from the original checkpoint."


def gguf_config(file: GgufFile) -> PreTrainedConfig:
    stated = _stated(file)
    try:
        config: PreTrainedConfig = transformers.AutoConfig.from_pretrained(
            file.path.parent, gguf_file=file.path.name
        )
    except Exception as error:  # each config class validates in its own way
        raise BuildError(f"transformers cannot read the config of {file.name}: {error!r}") from None
    config.pad_token_id = None  # Phi-3's default may lie past the vocabulary
    if head_dim := stated.get("attention.key_length"):
        config.head_dim = head_dim
    if width := stated.get("expert_feed_forward_length"):
        config.moe_intermediate_size = width
    if recurrent := stated.get("attention.recurrent_layers"):
        kinds = ["linear_attention" if x else "full_attention" for x in recurrent]
        config.layer_types = kinds[: config.num_hidden_layers]
    rope: Any = config.rope_parameters
    if file.architecture == "gemma3":
        if not stated.get("attention.sliding_window"):
            raise _refusal(file, "is a Gemma 3 with no sliding window")
        # A file does not state the scale of attention, and llama.cpp tells it by the model's size.
        is_largest = config.num_hidden_layers == _GEMMA3_27B_LAYERS
        by_width = config.hidden_size // config.num_attention_heads
        config.query_pre_attn_scalar = by_width if is_largest else config.head_dim
        if theta := stated.get("rope.freq_base_swa"):
            rope["sliding_attention"]["rope_theta"] = theta
        rope = rope["full_attention"]
    if file.architecture == "phi3":
        config.sliding_window = stated.get("attention.sliding_window") or None
        head_dim = head_dim or config.hidden_size // config.num_attention_heads
        rope["partial_rotary_factor"] = stated.get("rope.dimension_count", head_dim) / head_dim
    rope.update(_rope_scaling(file, stated, config))
    if length := rope.get("original_max_position_embeddings"):
        config.original_max_position_embeddings = length  # Phi-3's default would go before
    return config


def _stated(file: GgufFile) -> dict[str, Any]:
    """What the file says of its architecture."""
    if (kind := file.metadata.get("general.type", "model")) != "model":
        raise UnsupportedModelError(f"{file.name} is not a whole model: its general.type is {kind}")
    if file.architecture not in _ARCHITECTURES:
        raise UnsupportedModelError(
            f"{file.name} has the architecture {file.architecture!r}, and those that build from "
            f"GGUF are {', '.join(_ARCHITECTURES)}. {_ADVICE}"
        )
    prefix = f"{file.architecture}."
    stated = {k.removeprefix(prefix): v for k, v in file.metadata.items() if k.startswith(prefix)}
    for key in sorted(stated.keys() - _USUAL_KEYS - _ARCHITECTURES[file.architecture]):
        if stated[key]:
            raise _refusal(file, f"sets {prefix}{key}")
    return stated


def _rope_scaling(file: GgufFile, stated: dict[str, Any], config: Any) -> dict[str, Any]:
    original = stated.get("rope.scaling.original_context_length")
    length = {"original_max_position_embeddings": original}
    if _LLAMA3_DIVISORS in file.readers:
        return _llama3_scaling(file, config)
    if _LONG_ROPE["long_factor"] in file.readers:
        factors = {name: file.readers[key]().tolist() for name, key in _LONG_ROPE.items()}
        attention = {"attention_factor": stated.get("rope.scaling.attn_factor", 1.0)}
        return {"rope_type": "longrope", **factors, **attention, **length}
    # As in llama.cpp, a factor alone is linear.
    kind, factor = stated.get("rope.scaling.type", "linear"), stated.get("rope.scaling.factor")
    if kind == "none" or factor in (None, 0, 1):
        return {}
    if kind not in ("linear", "yarn"):
        raise _refusal(file, f"scales its rotary embeddings by {kind}")
    return {"rope_type": kind, "factor": factor, **(length if kind == "yarn" else {})}


def _llama3_scaling(file: GgufFile, config: Any) -> dict[str, Any]:
    """A file has only the result: a divisor for each frequency. Every Llama 3 has the same
    settings but for the factor, which is the largest divisor."""
    divisors = file.readers[_LLAMA3_DIVISORS]()
    scaling = {
        "rope_type": "llama3",
        "factor": float(divisors.max()),
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    }
    scaled = copy.deepcopy(config)
    scaled.rope_parameters.update(scaling)
    frequencies, _ = ROPE_INIT_FUNCTIONS["llama3"](scaled)
    plain = config.rope_parameters["rope_theta"] ** -(torch.arange(len(divisors)) / len(divisors))
    if plain.shape != frequencies.shape or not (plain / frequencies).allclose(divisors, 1e-4):
        raise _refusal(file, f"scales its rotary embeddings ({_LLAMA3_DIVISORS}) unlike Llama 3")
    return scaling


def _refusal(file: GgufFile, what: str) -> UnsupportedModelError:
    return UnsupportedModelError(f"{file.name} {what}, which is not supported. {_ADVICE}")
