"""Tiny checkpoints with towers, for builds that leave the tower out."""

import json
import warnings
from unittest import mock

import torch
import transformers

from support import tokenizers
from support.checkpoints import SIZES, randomized

# As LLaVA's does, it drops content that is a plain string.
PARTS_ONLY = (
    "  {% for message in messages %}{{ message.role | upper }}: "
    "{% for part in message.content | selectattr('type', 'equalto', 'text') %}{{ part.text }} "
    "{% endfor %}{% endfor %}{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)
_LAYER = {"hidden_size": 32, "intermediate_size": 40, "num_attention_heads": 2}
_TOWER = _LAYER | {"num_hidden_layers": 1, "image_size": 28, "patch_size": 14}
_WINDOWS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 9}
_GEMMA = _WINDOWS | {"head_dim": 16, "pad_token_id": 0}
_PER_LAYER = {"vocab_size_per_layer_input": 475, "hidden_size_per_layer_input": 8}
_EXPERTS = {"num_local_experts": 4, "intermediate_size_mlp": 64, "attention_chunk_size": 16}
_SPEECH = {"d_model": 32, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 40}

# The model type: what its text config sets beside SIZES, and the rest of its config.
TOWER_MODELS = {
    "llava": ({"model_type": "llama"}, {"vision_config": _TOWER}),
    "llava_next": ({"model_type": "mistral"}, {"vision_config": _TOWER}),
    "llava_onevision": ({"model_type": "qwen2"}, {"vision_config": _TOWER}),
    "internvl": ({"model_type": "qwen2"}, {"vision_config": _TOWER}),
    "idefics2": (
        {"model_type": "mistral"},
        {"vision_config": _TOWER, "perceiver_config": {"hidden_size": 72, "resampler_depth": 1}},
    ),
    "aya_vision": (
        {"model_type": "cohere2"} | _WINDOWS,
        {"vision_config": _TOWER, "alignment_intermediate_size": 32},
    ),
    "mistral3": ({"head_dim": 16}, {"vision_config": _TOWER}),
    "paligemma": ({"model_type": "gemma", "head_dim": 16}, {"vision_config": _TOWER}),
    "mllama": (
        {
            "num_hidden_layers": 3,
            "cross_attention_layers": [1],
            "pad_token_id": 0,
            "bos_token_id": 1,
        },
        {"vision_config": _TOWER | {"num_global_layers": 1, "vision_output_dim": 64}},
    ),
    "llama4": (
        _EXPERTS | {"head_dim": 16},
        {"vision_config": _TOWER | {"projector_input_dim": 32, "projector_output_dim": 32}},
    ),
    # As in the published one, the image's token lies past the vocabulary.
    "gemma3": (_GEMMA, {"vision_config": _TOWER, "mm_tokens_per_image": 4}),
    "gemma3n": (
        _GEMMA
        | _PER_LAYER
        | {"num_kv_shared_layers": 0, "activation_sparsity_pattern": [0.95, 0.0], "laurel_rank": 8},
        {
            "vision_config": {"hidden_size": 32, "vocab_offset": 465, "vocab_size": 5},
            "audio_config": {"hidden_size": 32, "vocab_offset": 470, "vocab_size": 5}
            | {"conf_num_hidden_layers": 1},
        },
    ),
    "gemma4": (
        _GEMMA | _PER_LAYER | {"global_head_dim": 32},
        {"vision_config": _LAYER | {"num_hidden_layers": 1, "position_embedding_size": 16}},
    ),
    "qwen2_audio": ({"model_type": "qwen2"}, {"audio_config": _SPEECH}),
}


def write_tower_model(model_type, folder):
    """transformers saves the tensors under the names that they were published with."""
    text, rest = TOWER_MODELS[model_type]
    settings = json.loads(json.dumps({"text_config": SIZES | text, **rest}))  # configs keep theirs
    config = transformers.AutoConfig.for_model(model_type, **settings)
    with without_timm():
        model = transformers.AutoModelForMultimodalLM.from_config(config)
    with warnings.catch_warnings(
        action="ignore"
    ):  # of Llama 4's complex buffer, which is not saved
        model = randomized(model)
    model.save_pretrained(folder)
    tokenizer = tokenizers.byte_level()
    tokenizer.save_pretrained(folder)
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": PARTS_ONLY}))
    return folder


def without_timm():
    """Gemma 3n's tower gets one layer, under the name that timm's have."""
    from transformers.models.timm_wrapper.modeling_timm_wrapper import TimmWrapperModel

    def make(self, config):
        transformers.PreTrainedModel.__init__(self, config)
        self.timm_model = torch.nn.Sequential(torch.nn.Linear(2, 2))

    return mock.patch.object(TimmWrapperModel, "__init__", make)
