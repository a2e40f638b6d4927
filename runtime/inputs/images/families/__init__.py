"""The run half of each vision family. Its adapter is in builder/source/vision."""

from aotpack.runtime.inputs.images.families.fixed_size import FixedSize
from aotpack.runtime.inputs.images.families.gemma4 import Gemma4
from aotpack.runtime.inputs.images.families.idefics3 import Idefics3
from aotpack.runtime.inputs.images.families.pixtral import Pixtral
from aotpack.runtime.inputs.images.families.qwen_vl import QwenVL
from aotpack.runtime.inputs.images.family import Family

FAMILIES: dict[str, type[Family]] = {
    "qwen_vl": QwenVL,
    "idefics3": Idefics3,
    "fixed_size": FixedSize,
    "gemma4": Gemma4,
    "pixtral": Pixtral,
}
