"""One small adapter for each vision family. Its run half is in runtime/inputs/images/families."""

from transformers import PreTrainedConfig

from aotpack.builder.source.vision.adapter import Adapter
from aotpack.builder.source.vision.idefics3 import Idefics3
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
}


def adapter_class(config: PreTrainedConfig) -> type[Adapter] | None:
    return ADAPTERS.get(config.model_type)
