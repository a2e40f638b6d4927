"""One small adapter for each vision family. Its run half is in runtime/inputs/images/families."""

from transformers import PreTrainedConfig

from aotpack.builder.source.vision.adapter import Adapter
from aotpack.builder.source.vision.gemma3 import Gemma3
from aotpack.builder.source.vision.gemma4 import Gemma4
from aotpack.builder.source.vision.idefics3 import Idefics3
from aotpack.builder.source.vision.mistral3 import Mistral3
from aotpack.builder.source.vision.qwen_vl import Qwen2VL, Qwen3VL, Qwen25VL

ADAPTERS: dict[str, type[Adapter]] = {
    "qwen2_vl": Qwen2VL,
    "qwen2_5_vl": Qwen25VL,
    "qwen3_vl": Qwen3VL,
    "qwen3_vl_moe": Qwen3VL,
    "qwen3_5": Qwen3VL,
    "qwen3_5_moe": Qwen3VL,
    "idefics3": Idefics3,
    "smolvlm": Idefics3,
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "mistral3": Mistral3,
}


def adapter_class(config: PreTrainedConfig) -> type[Adapter] | None:
    """None if the tower is not the one that the family's adapter knows, or if there is none."""
    adapter, tower = ADAPTERS.get(config.model_type), getattr(config, "vision_config", None)
    return adapter if adapter and tower and adapter.tower_type in (None, tower.model_type) else None
