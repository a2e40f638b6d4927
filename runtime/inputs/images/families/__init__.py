"""The run half of each vision family. Its adapter is in builder/source/vision."""

from aotpack.runtime.inputs.images.families.idefics3 import Idefics3
from aotpack.runtime.inputs.images.families.qwen_vl import QwenVL
from aotpack.runtime.inputs.images.family import Family

FAMILIES: dict[str, type[Family]] = {"qwen_vl": QwenVL, "idefics3": Idefics3}
