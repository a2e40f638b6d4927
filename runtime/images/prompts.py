"""Places a request's images among its tokens."""

import hashlib
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from PIL.Image import Image

from aotpack.runtime.engine.request import PlacedImage, Prompt
from aotpack.runtime.errors import OptionError, PackageError, RequestError
from aotpack.runtime.images.decode import copy_as_rgb, decode
from aotpack.runtime.images.errors import ImageError
from aotpack.runtime.images.family import Family, Piece, PixelRange
from aotpack.runtime.images.idefics3 import Idefics3
from aotpack.runtime.images.qwen_vl import QwenVL
from aotpack.runtime.images.sources import MediaPolicy
from aotpack.runtime.manifest import ModelSpec
from aotpack.runtime.options import EngineOptions
from aotpack.runtime.targets import Array
from aotpack.runtime.text.messages import ImageSource

FAMILIES: dict[str, type[Family]] = {"qwen_vl": QwenVL, "idefics3": Idefics3}

MAX_IMAGES = 64
MAX_RESIZED_PIXELS = 4096 * 4096
MODEST_PIXELS = 1_000_000  # about 1,000 tokens
_MANY_TOKENS = 2048

logger = logging.getLogger("aotpack")


class ImagePrompts:
    """Decoding happens here, on the caller's thread and never on the engine's."""

    def __init__(self, model: ModelSpec, options: EngineOptions) -> None:
        self._vision = vision = model["vision"]
        if vision["family"] not in FAMILIES:
            raise PackageError(
                f"this runtime lacks the vision family {vision['family']}; upgrade it"
            )
        self._family = FAMILIES[vision["family"]](vision["settings"])
        self._policy = MediaPolicy(options.allowed_media_domains, options.allowed_local_media_path)
        self._max_tokens = options.max_model_len or model["max_model_len"]
        built = PixelRange(vision["min_pixels"], vision["max_pixels"])
        self._pixels = overridden(built, options.min_pixels, options.max_pixels)
        self._has_chosen_size = options.max_pixels is not None

    def prompt(
        self,
        text: str,
        sources: Sequence[ImageSource],
        options: Mapping[str, Any],
        encode: Callable[[str], list[int]],
    ) -> Prompt:
        pixels = self._pixels_for(options)
        if not sources:
            return Prompt(encode(text))
        if len(sources) > MAX_IMAGES:
            raise RequestError(
                f"the messages hold {len(sources)} images, and the limit is {MAX_IMAGES}",
                "messages",
            )
        placeholder = self._vision["placeholder"]
        expanded, *between = text.split(placeholder)
        if len(between) != len(sources):
            raise RequestError(
                f"the prompt has {len(between)} of {placeholder} for {len(sources)} images. Beside "
                "an image, no text may hold it. Some templates take images only from the user.",
                "messages",
            )
        pieces: list[Piece] = []
        for source, following in zip(sources, between, strict=True):
            more, stand_in = self._cut(source, pixels)
            pieces += more
            expanded += stand_in + following
            self._check_length(pieces)
        largest = max(piece.grid[0] * piece.grid[1] for piece in pieces)
        if largest > _MANY_TOKENS and not (self._has_chosen_size or options.get("max_pixels")):
            logger.warning(
                "An image takes %d tokens, which is slow. --max-pixels %d would shrink it.",
                largest,
                MODEST_PIXELS,
            )
        return self._place(encode(expanded), pieces)

    def _pixels_for(self, options: Mapping[str, Any]) -> PixelRange:
        try:
            if unknown := min(options.keys() - PixelRange._fields, default=None):
                raise OptionError(f"it takes min_pixels and max_pixels, not {unknown!r}")
            return overridden(self._pixels, **options)
        except OptionError as error:
            raise RequestError(f"mm_processor_kwargs: {error}", "mm_processor_kwargs") from None

    def _cut(self, source: ImageSource, pixels: PixelRange) -> tuple[list[Piece], str]:
        value, where = source
        try:
            image = (
                copy_as_rgb(value) if isinstance(value, Image) else decode(self._policy.read(value))
            )
            return self._family.cut(image, pixels, self._vision["placeholder"])
        except ImageError as error:
            name = value if isinstance(value, os.PathLike) else where
            raise RequestError(f"cannot use the image {name}: {error}", where) from None

    def _check_length(self, pieces: Sequence[Piece]) -> None:
        tokens = sum(piece.grid[0] * piece.grid[1] for piece in pieces)
        if tokens >= self._max_tokens:
            raise RequestError(
                f"the prompt is too long: its images alone take {tokens} tokens, and the maximum "
                f"context length is {self._max_tokens}. Lower max_pixels, or send fewer.",
                "messages",
            )

    def _place(self, token_ids: list[int], pieces: Sequence[Piece]) -> Prompt:
        placed, end = [], 0
        for piece in pieces:
            start = token_ids.index(self._vision["token_id"], end)
            end = start + piece.grid[0] * piece.grid[1]
            digest = hashlib.sha256(repr(piece.pixels.shape).encode())
            digest.update(np.ascontiguousarray(piece.pixels).data)
            inputs = partial(self._family.tower_inputs, piece)
            placed.append(PlacedImage(start, end, digest.digest(), inputs))
        is_spatial = self._vision["position_axes"] > 1
        positions = _spatial_positions(len(token_ids), placed, pieces) if is_spatial else None
        return Prompt(token_ids, images=tuple(placed), positions=positions)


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


def _spatial_positions(length: int, placed: list[PlacedImage], pieces: Sequence[Piece]) -> Array:
    """Time, row and column. Text counts on all three, and resumes past an image's longer side."""
    positions = np.arange(length, dtype=np.int32)[:, None].repeat(3, axis=1)
    for image, piece in zip(placed, pieces, strict=True):
        cells = np.indices((1, *piece.grid)).reshape(3, -1).T
        positions[image.start : image.end] = positions[image.start] + cells
        positions[image.end :] -= len(cells) - max(piece.grid)
    return positions
