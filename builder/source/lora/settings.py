"""Reads adapter_config.json, and refuses what merging would get wrong."""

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
    refused = [name for name in settings.keys() - _APPLIED - _FOR_TRAINING if settings[name]]
    if settings.get("init_lora_weights", True) not in _PLAIN_INITIALIZATIONS:
        refused.append("init_lora_weights")
    if refused:
        name = min(refused)
        raise UnsupportedModelError(
            f"the adapter sets {name} to {settings[name]!r:.60}, which is not supported. {_ADVICE}"
        )
    return {name: value for name, value in settings.items() if name in _APPLIED}
