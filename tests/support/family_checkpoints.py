"""Tiny Gemma 3, Gemma 4 and Mistral 3 checkpoints, laid out as the published ones are."""

import functools
import importlib
import json
import string
import sys

import torch
import transformers
from safetensors.torch import save_file

from support import tokenizers
from support.checkpoints import SIZES, randomized

_TEXT = SIZES | {"max_position_embeddings": 2048, "head_dim": 16}
# The window is shorter than an image, so the way in which the two combine shows.
_GEMMA_TEXT = _TEXT | {"sliding_window": 9, "pad_token_id": 0}
_ALTERNATING = ["sliding_attention", "full_attention"]
_TOWER = {
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "hidden_size": 48,
    "intermediate_size": 76,
    "patch_size": 4,
}
_GEMMA4_TEXT = _GEMMA_TEXT | {
    "global_head_dim": 32,
    "final_logit_softcapping": 9.0,
    "vocab_size_per_layer_input": SIZES["vocab_size"],
}
_GEMMA4_TOWER = _TOWER | {
    "num_key_value_heads": 2,
    "head_dim": 24,
    "position_embedding_size": 512,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0},
}

# Name: the model type, and its config.
FAMILY_MODELS = {
    "gemma3_vision": (
        "gemma3",
        {
            "text_config": _GEMMA_TEXT
            | {
                "num_hidden_layers": 3,
                "layer_types": [*_ALTERNATING, "sliding_attention"],
                "query_pre_attn_scalar": 20,
                "rope_scaling": {"rope_type": "linear", "factor": 8.0},
            },
            "vision_config": _TOWER | {"image_size": 48, "vision_use_head": False},
            "mm_tokens_per_image": 36,
        },
    ),
    # As the large ones, whose images attend both ways.
    "gemma4_vision": (
        "gemma4",
        {
            "text_config": _GEMMA4_TEXT
            | {
                "num_hidden_layers": 4,
                "layer_types": _ALTERNATING * 2,
                "use_bidirectional_attention": "vision",
                "hidden_size_per_layer_input": 0,
                "attention_k_eq_v": True,
                "num_global_key_value_heads": 1,
            },
            "vision_config": _GEMMA4_TOWER | {"standardize": True},
        },
    ),
    # As the small ones, which are causal, hear too, and have an embedding for each layer.
    "gemma4_audio": (
        "gemma4",
        {
            "text_config": _GEMMA4_TEXT
            | {
                "num_hidden_layers": 4,
                "layer_types": _ALTERNATING * 2,
                "hidden_size_per_layer_input": 16,
                "num_kv_shared_layers": 2,
                "use_double_wide_mlp": True,
            },
            "vision_config": _GEMMA4_TOWER | {"use_clipped_linears": True},
            "audio_config": {
                "hidden_size": 16,
                "num_hidden_layers": 1,
                "num_attention_heads": 2,
                "subsampling_conv_channels": [8, 4],
                "output_proj_dims": 24,
            },
        },
    ),
    "mistral3": (
        "mistral3",
        {
            "text_config": _TEXT | {"model_type": "mistral", "sliding_window": None},
            "vision_config": _TOWER | {"model_type": "pixtral", "image_size": 88, "head_dim": 24},
            "tie_word_embeddings": False,
        },
    ),
}

_GEMMA_MARKS = {
    "gemma3": {
        "boi_token": "<start_of_image>",
        "eoi_token": "<end_of_image>",
        "image_token": "<image_soft_token>",
        "sot_token": "<start_of_turn>",
        "eot_token": "<end_of_turn>",
    },
    "gemma4": {
        "boi_token": "<|image>",
        "eoi_token": "<image|>",
        "image_token": "<|image|>",
        "boa_token": "<|audio>",
        "eoa_token": "<audio|>",
        "audio_token": "<|audio|>",
        "video_token": "<|video|>",
        "sot_token": "<|turn>",
        "eot_token": "<turn|>",
    },
}
_MISTRAL_MARKS = ["[INST]", "[/INST]", "[IMG]", "[IMG_BREAK]", "[IMG_END]"]
_PREPROCESSORS = {
    "gemma3": {
        "image_processor_type": "Gemma3ImageProcessor",
        "size": {"height": 48, "width": 48},
        "resample": 2,
        "image_seq_length": 36,
        **dict.fromkeys(("do_convert_rgb", "do_pan_and_scan", "pan_and_scan_max_num_crops")),
    },
    "gemma4": {
        "image_processor_type": "Gemma4ImageProcessor",
        "max_soft_tokens": 140,
        "patch_size": 4,
        "pooling_kernel_size": 3,
    },
    "mistral3": {
        "image_processor_type": "PixtralImageProcessorFast",
        "size": {"longest_edge": 88},
        "patch_size": 4,
        "do_center_crop": None,
    },
}
_PROCESSORS = {
    "gemma3": {"image_seq_length": 36},
    "gemma4": {"image_seq_length": 140},
    "mistral3": {"patch_size": 4, "spatial_merge_size": 2, "image_break_token": "[IMG_BREAK]"},
}
# The names from before transformers moved each part under `model`.
_OLD_NAMES = {
    "model.language_model.": "language_model.model.",
    "lm_head.": "language_model.lm_head.",
    "model.multi_modal_projector.": "multi_modal_projector.",
}
_OLD_TOWERS = {"gemma3": "vision_tower.vision_model.", "mistral3": "vision_tower."}


def write_family_model(name, folder, **text_changes):
    kind, settings = FAMILY_MODELS[name]
    tokenizer, template, ids = _mistral_text() if kind == "mistral3" else _gemma_text(kind)
    settings = json.loads(json.dumps(settings))
    settings["text_config"] |= text_changes
    config = transformers.AutoConfig.for_model(kind, **settings, **ids)
    model = randomized(transformers.AutoModelForImageTextToText.from_config(config))
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    save_file(dict(_as_published(kind, model)), folder / "model.safetensors", {"format": "pt"})
    tokenizer.save_pretrained(folder)

    files = {"processor_config.json": _PROCESSORS[kind]}
    if kind == "gemma4":  # one file holds the settings of all of its processors
        files["processor_config.json"] = _PROCESSORS[kind] | {
            "image_processor": _PREPROCESSORS[kind]
        }
        (folder / "chat_template.jinja").write_text(template)
    else:
        files["preprocessor_config.json"] = _PREPROCESSORS[kind]
        files["chat_template.json"] = {"chat_template": template}
    for file, content in files.items():
        (folder / file).write_text(json.dumps(content))
    return folder


def processor_of(folder):
    """The family's own, with Pillow's image processor, and none for clips or sounds."""
    kind = transformers.AutoConfig.from_pretrained(folder).model_type
    name = "Pixtral" if kind == "mistral3" else kind.title()
    base = _pixtral_processor() if kind == "mistral3" else getattr(transformers, f"{name}Processor")
    lenient = type(base.__name__, (base,), {"check_argument_for_proper_class": lambda *_: None})
    settings, _ = base.get_processor_dict(folder)
    settings["image_processor"] = getattr(transformers, f"{name}ImageProcessorPil").from_pretrained(
        folder
    )
    if kind == "gemma4":
        settings |= {"feature_extractor": None, "video_processor": None}
    return lenient(tokenizer=transformers.AutoTokenizer.from_pretrained(folder), **settings)


@functools.cache
def _pixtral_processor():
    """It imports one function from the torchvision form, which the Pillow form has too."""
    package = "transformers.models.pixtral"
    pillow = importlib.import_module(f"{package}.image_processing_pil_pixtral")
    sys.modules[f"{package}.image_processing_pixtral"] = pillow
    try:
        return importlib.import_module(f"{package}.processing_pixtral").PixtralProcessor
    finally:
        del sys.modules[f"{package}.image_processing_pixtral"]


def processed(folder, messages, **options):
    """The prompt's ids, and the model's other inputs. The template writes the start token."""
    processor = processor_of(folder)
    contents = [m["content"] for m in messages if not isinstance(m["content"], str)]
    images = [part["image"] for content in contents for part in content if "image" in part]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    options |= {"add_special_tokens": False, "return_tensors": "pt"}
    inputs = dict(processor(text=[text], images=[images] if images else None, **options))
    return inputs.pop("input_ids")[0].tolist(), inputs


def _parts(image):
    return (
        "{% if message.content is string %}{{ message.content | trim }}"
        "{% else %}{% for part in message.content %}{% if part.type == 'image' %}"
        + image
        + "{% else %}{{ part.text | trim }}{% endif %}{% endfor %}{% endif %}"
    )


def _gemma_text(kind):
    """Two newlines are one token, and three another, so an image's frame merges with its text."""
    marks, merges = _GEMMA_MARKS[kind], [("\n", "\n"), ("\n\n", "\n")]
    merges += [("▁", letter) for letter in string.ascii_lowercase]
    tokens = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *(f"<0x{n:02X}>" for n in range(256))]
    tokens += ["▁", "\n", *string.ascii_letters, *(a + b for a, b in merges)]
    vocab = {token: index for index, token in enumerate(tokens)}
    tokenizer = transformers.GemmaTokenizer(
        vocab, merges, add_bos_token=True, extra_special_tokens=marks
    )
    image = marks["boi_token" if kind == "gemma3" else "image_token"]
    template = (
        "{{ bos_token }}{% for message in messages %}"
        + marks["sot_token"]
        + "{{ 'model' if message.role == 'assistant' else message.role }}{{ '\\n' }}"
        + _parts(image)
        + marks["eot_token"]
        + "\n{% endfor %}{% if add_generation_prompt %}"
        + marks["sot_token"]
        + "model\n{% endif %}"
    )
    names = ["boi", "eoi", "image", *(["audio", "video"] if kind == "gemma4" else [])]
    ending = "index" if kind == "gemma3" else "id"
    ids = {f"{x}_token_{ending}": tokenizer.get_vocab()[marks[f"{x}_token"]] for x in names}
    return tokenizer, template, ids


def _mistral_text():
    tokenizer = tokenizers.byte_fallback()
    tokenizer.backend_tokenizer.normalizer = None  # Tekken puts no space before a text
    tokenizer.chat_template = None
    tokenizer.add_tokens(_MISTRAL_MARKS, special_tokens=True)
    template = (
        "{{ bos_token }}{% for message in messages %}"
        "{% if message.role == 'user' %}[INST]{% endif %}"
        + _parts("[IMG]")
        + "{{ '[/INST]' if message.role == 'user' else eos_token }}{% endfor %}"
    )
    return tokenizer, template, {"image_token_index": tokenizer.convert_tokens_to_ids("[IMG]")}


def _as_published(kind, model):
    tensors = dict(model.named_parameters())  # which leaves out a tied head
    tensors |= _learned_buffers(model)
    renamed = _OLD_NAMES | {"model.vision_tower.": _OLD_TOWERS[kind]} if kind in _OLD_TOWERS else {}
    for key, tensor in tensors.items():
        new = next((new for new in renamed if key.startswith(new)), None)
        yield key.replace(new, renamed[new], 1) if new else key, tensor.detach().contiguous()


def _learned_buffers(model):
    """Gemma 4 saves these, and their defaults would change nothing."""
    random, saved = torch.Generator().manual_seed(1), model.state_dict()
    centres = {"min": -1.5, "max": 1.5, "bias": 0.0}
    return {
        name: centres.get(name.rpartition("_")[2], 1.0)
        + 0.2 * torch.randn(buffer.shape, generator=random).to(buffer.dtype)
        for name, buffer in model.named_buffers()
        if name in saved
    }
