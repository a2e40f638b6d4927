"""Tiny vision checkpoints, with the quirks that the published ones have on disk."""

import json

import transformers
from safetensors.torch import save_file

from support import tokenizers
from support.checkpoints import GATED_DELTA, SHARED_EXPERT, SIZES, randomized

_TEXT = SIZES | {"hidden_size": 96, "num_attention_heads": 4, "max_position_embeddings": 1024}
_SECTIONS = {"rope_type": "default", "rope_theta": 1e3, "mrope_section": [2, 5, 5]}
_QWEN2_TEXT = _TEXT | {"rope_parameters": _SECTIONS}
_QWEN3_TEXT = _TEXT | {
    "head_dim": 32,
    "num_hidden_layers": 3,
    "rope_parameters": _SECTIONS | {"mrope_section": [6, 5, 5], "mrope_interleaved": True},
}
_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 40}
_TOWER = {"depth": 2, "num_heads": 2, "hidden_size": 48, "intermediate_size": 76}
_QWEN3_TOWER = _TOWER | {
    "out_hidden_size": 96,
    "num_position_embeddings": 36,
    "deepstack_visual_indexes": [0, 1],
}
_QWEN3_5_ROPE = {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.25}
_QWEN3_5_TEXT = _TEXT | GATED_DELTA | {"rope_parameters": _SECTIONS | _QWEN3_5_ROPE}
_QWEN3_5_TOWER = _QWEN3_TOWER | {"deepstack_visual_indexes": []}
_WINDOWS = {"out_hidden_size": 96, "window_size": 56, "fullatt_block_indexes": [1]}

# As some published templates do, it would drop content that is a plain string.
_PARTS_ONLY = (
    "{% for message in messages %}{{ message.role }}:{% for part in message.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% elif part.type == 'image' %}<image>{% endif %}"
    "{% endfor %}<end_of_utterance>\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)

# It writes what SmolVLM2's does, and like that one has no place for a video.
_SMOLVLM2_TEMPLATE = (
    "<|im_start|>{% for message in messages %}{{ message.role | capitalize }}:"
    "{{ '' if message.content[0].type == 'image' else ' ' }}{% for part in message.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}<end_of_utterance>\n"
    "{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)

# Name: the model type, the text config and the vision config.
VISION_MODELS = {
    "qwen2_vl": (
        "qwen2_vl",
        _QWEN2_TEXT,
        {"depth": 2, "num_heads": 2, "embed_dim": 48, "hidden_size": 96},
    ),
    "qwen2_5_vl": ("qwen2_5_vl", _QWEN2_TEXT, _TOWER | _WINDOWS),
    "qwen3_vl": ("qwen3_vl", _QWEN3_TEXT, _QWEN3_TOWER),
    "qwen3_vl_moe": ("qwen3_vl_moe", _QWEN3_TEXT | _EXPERTS, _QWEN3_TOWER),
    "smolvlm": (
        "idefics3",
        _TEXT | {"model_type": "llama", "vocab_size": 510},
        {
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "hidden_size": 48,
            "intermediate_size": 76,
            "image_size": 64,
            "patch_size": 10,
        },
    ),
}
RECURRENT_VISION_MODELS = {
    "qwen3_5": ("qwen3_5", _QWEN3_5_TEXT, _QWEN3_5_TOWER),
    "qwen3_5_moe": ("qwen3_5_moe", _QWEN3_5_TEXT | SHARED_EXPERT, _QWEN3_5_TOWER),
}
SMOLVLM2 = {"smolvlm2": ("smolvlm", *VISION_MODELS["smolvlm"][1:])}
ALL_VISION_MODELS = VISION_MODELS | RECURRENT_VISION_MODELS | SMOLVLM2
QWEN_VL = [name for name in VISION_MODELS if name.startswith("qwen")]


def write_vision_model(name, folder, text_changes=(), tower_changes=()):
    model_type, text, vision = ALL_VISION_MODELS[name]
    tokenizer = tokenizers.byte_level()
    describe = describe_qwen if name.startswith("qwen") else _describe_smolvlm
    settings, preprocessor, template = describe(name, tokenizer)
    text, vision = text | dict(text_changes), vision | dict(tower_changes)
    config = transformers.AutoConfig.for_model(
        model_type, text_config=text, vision_config=vision, **settings
    )
    model = randomized(transformers.AutoModelForImageTextToText.from_config(config))
    return save_vision_model(name, folder, model, tokenizer, preprocessor, template)


def save_vision_model(name, folder, model, tokenizer, preprocessor, template):
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    save_file(dict(_as_published(name, model)), folder / "model.safetensors", {"format": "pt"})

    # The processor's template is the one that knows images, and is in a file of its own.
    tokenizer.chat_template = None
    tokenizer.save_pretrained(folder)
    _write(folder / "chat_template.json", {"chat_template": template})
    _write(folder / "preprocessor_config.json", preprocessor)
    if name in SMOLVLM2:
        _write(folder / "processor_config.json", {"image_seq_len": 4})
    return folder


def describe_qwen(name, tokenizer):
    token_id = tokenizer.convert_tokens_to_ids
    settings = {
        "tie_word_embeddings": name != "qwen3_vl_moe",
        "image_token_id": token_id("<|image_pad|>"),
        "video_token_id": token_id("<|video_pad|>"),
        "vision_start_token_id": token_id("<|vision_start|>"),
        "vision_end_token_id": token_id("<|vision_end|>"),
    }
    if name.startswith("qwen3"):
        sizes = {"size": {"shortest_edge": 4096, "longest_edge": 262144}, "patch_size": 16}
        preprocessor = sizes | {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    else:
        preprocessor = {"min_pixels": 3136, "max_pixels": 200704, "patch_size": 14}
    return settings, preprocessor, tokenizers.CHATML


def _describe_smolvlm(name, tokenizer):
    tiles = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    marks = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
    tokenizer.add_tokens(marks + tiles, special_tokens=True)
    settings = {
        "scale_factor": 3,
        "pad_token_id": None,
        "image_token_id": tokenizer.convert_tokens_to_ids("<image>"),
    }
    preprocessor = {"size": {"longest_edge": 192}, "max_image_size": {"longest_edge": 64}}
    if name in SMOLVLM2:
        preprocessor["video_sampling"] = {
            "fps": 1,
            "max_frames": 6,
            "video_size": {"longest_edge": 64},
        }
    return settings, preprocessor, _SMOLVLM2_TEMPLATE if name in SMOLVLM2 else _PARTS_ONLY


def _as_published(name, model):
    for key, tensor in model.named_parameters():  # which leaves out a tied head
        if name.startswith("qwen2"):
            key = key.replace("model.visual.", "visual.").replace("model.language_model.", "model.")
        is_transposed = name == "qwen3_vl_moe" and ".experts." in key
        yield key, (tensor.mT if is_transposed else tensor).detach().contiguous()


def _write(path, content):
    path.write_text(json.dumps(content))
