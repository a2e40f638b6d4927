"""Checkpoints with the sizes of two published models, and random weights."""

import torch
import transformers
from transformers.initialization import no_init_weights

from support import tokenizers
from support.checkpoints import randomized
from support.vision_checkpoints import describe_qwen, save_vision_model

_FILLERS = 151_200  # with which the tokenizer is about as large as Qwen's
_DECODER = {
    "vocab_size": 151_936,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": True,
}
QWEN3_0_6B = _DECODER | {
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "max_position_embeddings": 40_960,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
}
QWEN3_VL_2B_TEXT = _DECODER | {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "max_position_embeddings": 262_144,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 5e6,
        "mrope_section": [24, 20, 20],
        "mrope_interleaved": True,
    },
}
QWEN3_VL_2B_TOWER = {
    "depth": 24,
    "num_heads": 16,
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "out_hidden_size": 2048,
    "num_position_embeddings": 2304,
    "deepstack_visual_indexes": [5, 11, 17],
}


def keep_one_layer(patch):
    """In each decoder, and in the tower."""
    for decoder in (QWEN3_0_6B, QWEN3_VL_2B_TEXT):
        patch.setitem(decoder, "num_hidden_layers", 1)
    patch.setitem(QWEN3_VL_2B_TOWER, "depth", 1)
    patch.setitem(QWEN3_VL_2B_TOWER, "deepstack_visual_indexes", [0])


def write_qwen3_0_6b(folder):
    config = transformers.Qwen3Config(**QWEN3_0_6B)
    _random_model(transformers.AutoModelForCausalLM, config).save_pretrained(folder)
    tokenizers.byte_level(_FILLERS).save_pretrained(folder)
    return folder


def write_qwen3_vl_2b(folder):
    tokenizer = tokenizers.byte_level(_FILLERS)
    settings, preprocessor, template = describe_qwen("qwen3_vl", tokenizer)
    preprocessor["size"] = {"shortest_edge": 65_536, "longest_edge": 16_777_216}
    config = transformers.Qwen3VLConfig(
        text_config=dict(QWEN3_VL_2B_TEXT), vision_config=dict(QWEN3_VL_2B_TOWER), **settings
    )
    model = _random_model(transformers.AutoModelForImageTextToText, config)
    return save_vision_model("qwen3_vl", folder, model, tokenizer, preprocessor, template)


def _random_model(kind, config):
    """Drawing the matrices twice would take most of a minute."""
    with no_init_weights():
        model = kind.from_config(config, dtype=torch.bfloat16)
    model.tie_weights()
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1:
            parameter.data.fill_(not name.endswith("bias"))
    return randomized(model)
