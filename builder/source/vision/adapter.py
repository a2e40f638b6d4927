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
from aotpack.builder.source.json_files import read_json
from aotpack.builder.source.plain_copy import plain_copy
from aotpack.runtime.inputs.images.family import PixelRange


class Adapter(ABC):
    family: ClassVar[str]  # a key of runtime.inputs.images.families.FAMILIES
    processor_class: ClassVar[str]  # transformers' image processor, in its Pillow form
    sample_pixels: ClassVar[PixelRange]  # keeps the verification's image small
    equal_processors: ClassVar[tuple[str, ...]] = ()  # other classes that do the same
    shared_sizes: ClassVar[Mapping[str, str]] = {}  # the processor's names, and the config's

    def __init__(self, folder: Path, model: Any) -> None:
        self.model = model
        self.config = model.config.vision_config
        reader = getattr(transformers, self.processor_class)
        with plain_copy(folder) as copy:
            try:
                saved, _ = reader.get_image_processor_dict(copy)
                self.processor = reader.from_dict(saved)
                self.pixel_range()
                self.settings()
            except OSError:
                read_json(folder / "processor_config.json")  # names it, if it is the broken one
                raise BuildError("the checkpoint has no valid preprocessor_config.json") from None
            except Exception as error:  # transformers takes any values, and fails when it uses them
                raise BuildError(f"preprocessor_config.json is not valid: {error}") from None
        self._refuse_other_processing(str(saved.get("image_processor_type")))

    def _refuse_other_processing(self, saved_class: str) -> None:
        if not self.processor.do_resize:
            raise UnsupportedModelError("its image processor does not resize (do_resize)")
        kind = saved_class.removesuffix("Fast").removesuffix("Pil")
        own = self.processor_class.removesuffix("Pil")
        if kind in dir(transformers) and kind not in (own, *self.equal_processors):
            raise UnsupportedModelError(
                f"its image_processor_type is {saved_class}, and a package cuts images as {own} "
                "does. Take the preprocessor_config.json of the original model."
            )
        for setting, size in self.shared_sizes.items():
            given, needed = getattr(self.processor, setting), getattr(self.config, size)
            if given != needed:
                raise BuildError(
                    f"its image processor's {setting} is {given}, and its vision tower's {size} is "
                    f"{needed}. Take the preprocessor_config.json of the original model."
                )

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

    def large_sample_pixels(self, max_pixels: int | None) -> PixelRange:
        """What keeps the tower's input as large as the model, or a build's `max_pixels`, allows.

        It must leave one piece. By default, all pieces are of one size.
        """
        return self.sample_pixels

    @abstractmethod
    def inputs(self) -> dict[str, Value]:
        """The tower's. The size "tokens" is the number of rows that it gives."""

    @abstractmethod
    def call_tower(self, model: Any, inputs: Mapping[str, Tensor]) -> Sequence[Tensor]:
        """The image's embeddings, and then any that are added after the decoder's first layers."""

    @abstractmethod
    def processed(self, image: Image, pixels: PixelRange) -> dict[str, Tensor]:
        """What the unmodified tower takes for this image, made by its own processor."""

    def reference_inputs(self, image: Image, token_ids: Tensor) -> dict[str, Tensor]:
        """What the unmodified model takes for this image, beside the tokens."""
        return self.processed(image, self.sample_pixels)


def _by_channel(given: Any) -> list[float]:
    red, green, blue = given if isinstance(given, Sequence) else [given] * 3
    return [float(red), float(green), float(blue)]
