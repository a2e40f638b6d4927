"""Places a request's images among its tokens."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from aotpack.runtime.engine.request import PlacedImage, Prompt
from aotpack.runtime.errors import OptionError, PackageError, RequestError
from aotpack.runtime.inputs.context_length import too_long
from aotpack.runtime.inputs.images.families import FAMILIES
from aotpack.runtime.inputs.images.family import Layout, Piece, PixelRange
from aotpack.runtime.inputs.images.picture import Picture
from aotpack.runtime.inputs.images.sources import MediaPolicy
from aotpack.runtime.inputs.messages import ImageSource
from aotpack.runtime.package.manifest import ModelSpec
from aotpack.runtime.params.engine import EngineOptions, parse_image_limit
from aotpack.runtime.targets import Array

MAX_RESIZED_PIXELS = 4096 * 4096
MODEST_PIXELS = 1_000_000  # about 1,000 tokens
_MANY_TOKENS = 2048

logger = logging.getLogger("aotpack")


class ImageSettings:
    """The package's and the engine options' settings for every image."""

    def __init__(self, model: ModelSpec, options: EngineOptions) -> None:
        self.vision = vision = model["vision"]
        if vision["family"] not in FAMILIES:
            raise PackageError(
                f"this runtime lacks the vision family {vision['family']}; upgrade it"
            )
        self.family = FAMILIES[vision["family"]](vision["settings"])
        self.policy = MediaPolicy(options.allowed_media_domains, options.allowed_local_media_path)
        self.max_tokens = options.max_model_len or model["max_model_len"]
        self.max_images = parse_image_limit(options.limit_mm_per_prompt)
        self.pixel_limit = options.limit_pixels_per_image
        self.has_chosen_size = bool(options.max_pixels or self.pixel_limit)
        built = PixelRange(vision["min_pixels"], vision["max_pixels"])
        self._pixels = self._limited(built, options.min_pixels, options.max_pixels)

    def pixels_for(self, options: Mapping[str, Any]) -> PixelRange:
        try:
            if unknown := min(options.keys() - PixelRange._fields, default=None):
                raise OptionError(f"it takes min_pixels and max_pixels, not {unknown!r}")
            return self._limited(self._pixels, **options)
        except OptionError as error:
            raise RequestError(f"mm_processor_kwargs: {error}", "mm_processor_kwargs") from None

    def layout(self, pixels: PixelRange, size: tuple[int, int]) -> Layout:
        layout, limit = self.family.layout(size, pixels), self.pixel_limit
        if limit and math.prod(layout.size) > limit:  # enlarging rounds up, and may pass it
            return self.family.layout(layout.size, PixelRange(None, limit))
        return layout

    def _limited(
        self, pixels: PixelRange, min_pixels: Any = None, max_pixels: Any = None
    ) -> PixelRange:
        least, most = overridden(pixels, min_pixels, max_pixels)
        if not (limit := self.pixel_limit):
            return PixelRange(least, most)
        if min_pixels and min_pixels > limit:
            raise OptionError(f"min_pixels {min_pixels} is above --limit-pixels-per-image {limit}")
        return PixelRange(least and min(least, limit), min(most or limit, limit))


class ImagePrompt:
    """Builds a prompt in stages: `read` each source, `preprocess` each picture, and `finish`.

    These run on the caller's thread, never on the engine's. A server budgets memory between them.
    """

    def __init__(
        self,
        settings: ImageSettings,
        text: str,
        sources: Sequence[ImageSource],
        options: Mapping[str, Any],
        encode: Callable[[str], list[int]],
    ) -> None:
        self.sources = sources
        self.pictures: list[Picture] = []
        self._settings, self._encode = settings, encode
        self._layout = partial(settings.layout, settings.pixels_for(options))
        self._has_chosen_size = settings.has_chosen_size or options.get("max_pixels")
        self.placeholder = settings.vision["placeholder"]
        if len(sources) > settings.max_images:
            raise RequestError(
                f"the messages hold {len(sources)} images, and the limit is {settings.max_images} "
                "(--limit-mm-per-prompt)",
                "messages",
            )
        self._texts = text.split(self.placeholder)
        if len(self._texts) != len(sources) + 1:
            raise RequestError(
                f"the prompt has {len(self._texts) - 1} of {self.placeholder} for {len(sources)} "
                "images. Beside an image, no text may hold it. Some templates take images only "
                "from the user.",
                "messages",
            )

    def build(self) -> Prompt:
        for picture in [self.read(source) for source in self.sources]:
            picture.preprocess(self.placeholder)
        return self.finish()

    def read(self, source: ImageSource) -> Picture:
        settings = self._settings
        self.pictures.append(Picture(source, settings.policy, settings.family, self._layout))
        tokens = sum(picture.least_tokens for picture in self.pictures)
        if tokens >= settings.max_tokens:
            reason = f"its images alone take {tokens} tokens"
            advice = "Lower max_pixels, or send fewer."
            raise too_long(reason, settings.max_tokens, "messages", advice=advice)
        return self.pictures[-1]

    def finish(self) -> Prompt:
        replacements = ["", *(picture.replacement for picture in self.pictures)]
        pairs = zip(replacements, self._texts, strict=True)
        token_ids = self._encode("".join(replacement + text for replacement, text in pairs))
        placed = self._place(token_ids)
        largest = max(image.end - image.start for image in placed)
        if largest > _MANY_TOKENS and not self._has_chosen_size:
            logger.warning(
                "An image takes %d tokens, which is slow. --max-pixels %d would shrink it.",
                largest,
                MODEST_PIXELS,
            )
        positions = None
        if self._settings.vision["position_axes"] > 1:
            pieces = [piece for picture in self.pictures for piece in picture.pieces]
            positions = _mrope_positions(len(token_ids), placed, pieces)
        return Prompt(token_ids, images=tuple(placed), positions=positions)

    def close(self) -> None:
        """For when the engine is done with the prompt."""
        for picture in self.pictures:
            picture.close()

    def _place(self, token_ids: list[int]) -> list[PlacedImage]:
        placed, end = [], 0
        for picture in self.pictures:
            for index, piece in enumerate(picture.pieces):
                start = token_ids.index(self._settings.vision["token_id"], end)
                end = start + piece.grid[0] * piece.grid[1]
                inputs = partial(picture.tower_inputs, index)
                placed.append(PlacedImage(start, end, picture.digests[index], inputs))
        return placed


def overridden(pixels: PixelRange, min_pixels: Any = None, max_pixels: Any = None) -> PixelRange:
    for name, value in (("min_pixels", min_pixels), ("max_pixels", max_pixels)):
        if value is not None and (type(value) is not int or not 1 <= value <= MAX_RESIZED_PIXELS):
            raise OptionError(f"{name} must be from 1 to {MAX_RESIZED_PIXELS}, not {value!r}")
    if min_pixels and max_pixels and min_pixels > max_pixels:
        raise OptionError(f"min_pixels {min_pixels} is above max_pixels {max_pixels}")
    least, most = min_pixels or pixels.min_pixels, max_pixels or pixels.max_pixels
    if least and most and least > most:  # the bound that was given moves the one that was not
        least = most = min_pixels or max_pixels
    return PixelRange(least, most)


def _mrope_positions(length: int, placed: list[PlacedImage], pieces: Sequence[Piece]) -> Array:
    """Time, row and column. Text counts on all three, and resumes past an image's longer side."""
    positions = np.arange(length, dtype=np.int32)[:, None].repeat(3, axis=1)
    for image, piece in zip(placed, pieces, strict=True):
        cells = np.indices((1, *piece.grid)).reshape(3, -1).T
        positions[image.start : image.end] = positions[image.start] + cells
        positions[image.end :] -= len(cells) - max(piece.grid)
    return positions
