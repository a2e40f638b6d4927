"""A checkpoint that has a tower, taken for its text alone.

The model stays whole, and is only ever called with text, so its own `forward` passes the tower by.
"""

from typing import Any

import transformers
from transformers import PreTrainedConfig, PreTrainedModel

_TOWERS = ("vision_config", "audio_config", "vq_config")
_GENERATORS = (
    transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING,
)


class _NoTowerConfig(PreTrainedConfig):
    model_type = "aotpack_no_tower"


class _NoTower(PreTrainedModel):
    config_class = _NoTowerConfig
    _keys_to_ignore_on_load_unexpected = (r"\.timm_model\.",)  # type: ignore[assignment]


transformers.AutoModel.register(_NoTowerConfig, _NoTower)


def has_tower(config: PreTrainedConfig) -> bool:
    return any(hasattr(config, name) for name in _TOWERS)


def whole_model_classes(config: PreTrainedConfig) -> Any:
    """The mapping that has the class which generates from all of this model's inputs."""
    found = (classes for classes in _GENERATORS if type(config) in classes)
    return next(found, transformers.MODEL_FOR_CAUSAL_LM_MAPPING)


def drop_timm_tower(config: PreTrainedConfig) -> None:
    """transformers leaves some towers to timm, which a build does not have, and text needs none."""
    tower: Any = getattr(config, "vision_config", None)
    made_by: Any = transformers.MODEL_MAPPING.get(type(tower), None)
    if getattr(made_by, "__name__", None) == "TimmWrapperModel":
        stand_in = _NoTowerConfig()
        vars(stand_in).update(vars(tower))  # the projector reads its sizes
        vars(config)["vision_config"] = stand_in  # a setter would check its class
