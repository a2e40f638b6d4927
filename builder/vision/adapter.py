"""What the builder must know about a vision family, and cannot find out by running it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import transformers
from PIL.Image import Image, Resampling
from torch import Tensor

from aotpack.builder.errors import BuildError, UnsupportedModelError
from aotpack.builder.graph import Value
from aotpack.runtime.images.family import PixelRange


class Adapter(ABC):
    family: ClassVar[str]  # a key of runtime.images.prompts.FAMILIES
    processor_class: ClassVar[str]  # transformers' image processor, in its Pillow form
    trial_pixels: ClassVar[PixelRange]  # keeps the verification's image small

    def __init__(self, folder: Path, model: Any) -> None:
        self.model = model
        self.config = model.config.vision_config
        try:
            self.processor = getattr(transformers, self.processor_class).from_pretrained(folder)
            self.pixel_range()
            self.settings()
        except OSError:
            raise BuildError("the checkpoint has no valid preprocessor_config.json") from None
        except Exception as error:  # transformers takes any values, and fails when it uses them
            raise BuildError(f"preprocessor_config.json is not valid: {error}") from None
        if not self.processor.do_resize:
            raise UnsupportedModelError("its image processor does not resize (do_resize)")

    def pixel_range(self) -> PixelRange:
        return PixelRange(None, None)

    def settings(self) -> dict[str, Any]:
        """What the run half needs in order to equal the processor."""
        processor = self.processor
        return {
            "patch_size": self.config.patch_size,
            "resample": int(Resampling(processor.resample)),
            "rescale_factor": float(processor.rescale_factor if processor.do_rescale else 1),
            "mean": _by_channel(processor.image_mean if processor.do_normalize else 0),
            "std": _by_channel(processor.image_std if processor.do_normalize else 1),
        }

    @abstractmethod
    def inputs(self) -> dict[str, Value]:
        """The tower's. The size "tokens" is the number of rows that it gives."""

    @abstractmethod
    def call_tower(self, model: Any, inputs: Mapping[str, Tensor]) -> Sequence[Tensor]:
        """The image's embeddings, and then any that are added after the decoder's first layers."""

    @abstractmethod
    def reference_inputs(self, image: Image, token_ids: Tensor) -> dict[str, Tensor]:
        """What the unmodified model takes for this image, made by its own processor."""


def _by_channel(given: Any) -> list[float]:
    red, green, blue = given if isinstance(given, Sequence) else [given] * 3
    return [float(red), float(green), float(blue)]
