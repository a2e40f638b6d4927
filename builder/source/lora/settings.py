"""Reads adapter_config.json, and refuses what merging would get wrong."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from aotpack.builder.errors import UnsupportedModelError
from aotpack.builder.source.json_files import read_json

_APPLIED = {
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "bias"),
    *("lora_bias", "fan_in_fan_out", "target_modules", "target_parameters", "exclude_modules"),
    *("layers_to_transform", "layers_pattern", "modules_to_save", "trainable_token_indices"),
    *("ensure_weight_tying", "task_type"),
}
_FOR_TRAINING = {
    *("peft_type", "peft_version", "auto_mapping", "base_model_name_or_path", "revision"),
    *("inference_mode", "lora_dropout", "init_lora_weights", "loftq_config", "eva_config"),
    *("megatron_core", "qalora_group_size", "runtime_config"),
}
# Other ways, such as PiSSA's, change the base's weights too.
_PLAIN_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal", "nora")
_ADVICE = "Merge it with peft's merge_and_unload(), save the result, and build that."


def read_settings(file: Path) -> dict[str, Any]:
    """Arguments for peft's LoraConfig."""
    settings = read_json(file)
    if (method := settings.get("peft_type")) != "LORA":
        raise UnsupportedModelError(
            f"the adapter's peft_type is {method!r}, and only LORA can be merged here, with rsLoRA "
            f"and DoRA. {_ADVICE}"
        )
    unknown = settings.keys() - _APPLIED - _FOR_TRAINING
    refused = [name for name in unknown if settings[name] and not name.startswith("unsloth_")]
    if settings.get("init_lora_weights", True) not in _PLAIN_INITIALIZATIONS:
        refused.append("init_lora_weights")
    if refused:
        name = min(refused)
        raise UnsupportedModelError(
            f"the adapter sets {name} to {settings[name]!r:.60}, which is not supported. {_ADVICE}"
        )
    return {name: value for name, value in settings.items() if name in _APPLIED}


def refuse_rescaled_experts(settings: dict[str, Any], stored_keys: Iterable[str]) -> None:
    """peft stacks the adapters that transformers 4 had on each expert. It gives the stack the plain
    alpha / r, whatever these settings say."""
    if any(re.search(r"\.experts\.\d+\.", key) for key in stored_keys):
        for name in ("use_rslora", "rank_pattern", "alpha_pattern"):
            if settings.get(name):
                raise UnsupportedModelError(
                    f"the adapter has tensors for each expert and sets {name}, which peft does not "
                    f"carry over to stacked ones. {_ADVICE} Use the transformers that trained it."
                )
