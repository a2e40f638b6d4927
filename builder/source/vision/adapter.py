"""What the builder must know about a vision family, and cannot find out by running it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import transformers
from PIL.Image import Image, Resampling
from torch import Tensor

from aotpack.builder import ops
from aotpack.builder.errors import BuildError, UnsupportedModelError
from aotpack.builder.graph import Rows, Value
from aotpack.builder.source.json_files import read_json
from aotpack.builder.source.plain_copy import plain_copy
from aotpack.runtime.inputs.images.family import PixelRange


class Adapter(ABC):
    family: ClassVar[str]  # a key of runtime.inputs.images.families.FAMILIES
    processor_class: ClassVar[str]  # transformers' image processor, in its Pillow form
    sample_pixels: ClassVar[PixelRange]  # keeps the verification's image small
    equal_processors: ClassVar[tuple[str, ...]] = ()  # other classes that do the same
    shared_sizes: ClassVar[Mapping[str, str]] = {}  # the processor's names, and the config's
    tower_type: ClassVar[str | None] = None  # its model_type, where a config may name any
    refused_switches: ClassVar[tuple[str, ...]] = ()  # of the processor
    token_types: ClassVar[str | None] = None  # the model's argument that marks an image's tokens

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
        self.prompt_settings = read_json(folder / "processor_config.json")
        self._refuse_other_processing(str(saved.get("image_processor_type")))
        self._refuse_other_prompts()
        self.check()

    def _refuse_other_processing(self, saved_class: str) -> None:
        if not self.processor.do_resize:
            raise UnsupportedModelError("its image processor does not resize (do_resize)")
        for switch in self.refused_switches:
            if getattr(self.processor, switch, None):
                raise UnsupportedModelError(f"its image processor sets {switch}")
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

    def _refuse_other_prompts(self) -> None:
        for setting, needed in self.prompt_sizes().items():
            if (given := self.prompt_settings.get(setting, needed)) != needed:
                raise BuildError(
                    f"its processor's {setting} is {given}, and config.json implies {needed}. Take "
                    "the processor_config.json of the original model."
                )
        config = self.model.config
        if config.image_token_id >= config.get_text_config().vocab_size:
            raise UnsupportedModelError("its image_token_id is not below its vocab_size")

    def check(self) -> None:  # noqa: B027
        """Refuses any other setting that a package would not follow."""

    def prompt_sizes(self) -> dict[str, int]:
        """What processor_config.json may set, and only to these values."""
        return {}

    @property
    def merge_size(self) -> int:
        """The side of the square of patches that becomes one token."""
        return 1

    @property
    def patch_rows(self) -> Rows:
        return Rows("tokens", self.merge_size**2)

    def patch_inputs(self, frames: int = 1, **widths: int) -> dict[str, Value]:
        """For `inputs`: the patches and their bounds, and that many integers for each patch."""
        return {
            "patches": Value(self.patch_rows, 3 * frames * self.config.patch_size**2),
            **{name: Value(self.patch_rows, width, "int32") for name, width in widths.items()},
            "cu_seqlens": Value(Rows("bounds"), 1, "int32"),
        }

    def by_token(self, patches: Tensor) -> Tensor:
        """Rows that come one square after another, as [tokens, patches of a token, width]."""
        count, width = self.merge_size**2, patches.shape[1]
        return ops.regroup(patches, count * width).view(-1, count, width)

    def pixel_range(self) -> PixelRange:
        return PixelRange(None, None)

    def settings(self) -> dict[str, Any]:
        """What the run half needs in order to equal the processor."""
        processor = self.processor
        return {
            "patch_size": self.config.patch_size,
            "merge_size": self.merge_size,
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
        inputs = self.processed(image, self.sample_pixels)
        if self.token_types:
            inputs[self.token_types] = (token_ids == self.model.config.image_token_id).int()
        return inputs

    def marks(self, tokenizer: Any) -> dict[str, str]:
        """More settings: the text of the tokens that the processor writes around an image.

        One named "placeholder" is what the chat template writes, if that is not the image token.
        """
        return {}

    def two_way_layers(self) -> tuple[str, ...]:
        """The decoder's layer types in which each of an image's tokens sees all the others."""
        return ()

    def two_way_tokens(self) -> int:
        """With such layers, the most tokens that one piece can have."""
        return 0

    def embed(self, model: Any, token_ids: Tensor) -> tuple[Tensor, dict[str, Any]]:
        """The tokens' embeddings, and any other arguments that the decoder takes for them."""
        return model.get_input_embeddings()(token_ids), {}

    def logits(self, model: Any, hidden: Tensor) -> Any:
        return model.get_output_embeddings()(hidden)


def special_tokens(tokenizer: Any, *names: str) -> list[str]:
    """Those that a processor asks the tokenizer for by name."""
    if missing := [name for name in names if not getattr(tokenizer, name, None)]:
        raise BuildError(f"tokenizer_config.json names no {missing[0]}")
    return [str(getattr(tokenizer, name)) for name in names]


def _by_channel(given: Any) -> list[float]:
    red, green, blue = given if isinstance(given, Sequence) else [given] * 3
    return [float(red), float(green), float(blue)]
