"""Places a request's images and videos among its tokens."""

import logging
import math
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from aotpack.runtime.engine.request import PlacedImage, Prompt
from aotpack.runtime.errors import RequestError
from aotpack.runtime.inputs.context_length import too_long
from aotpack.runtime.inputs.images.family import Piece
from aotpack.runtime.inputs.images.media import Media
from aotpack.runtime.inputs.images.picture import Picture
from aotpack.runtime.inputs.images.settings import MODEST_PIXELS, MediaSettings
from aotpack.runtime.inputs.images.video.clip import Clip
from aotpack.runtime.inputs.messages import MediaSource
from aotpack.runtime.targets import Array

_MANY_TOKENS = 2048

logger = logging.getLogger("aotpack")


class MediaPrompt:
    """Builds a prompt in stages: `read` each source, preprocess what that gives, and `finish`.

    These run on the caller's thread, never on the engine's. A server budgets memory between them.
    """

    def __init__(
        self,
        settings: MediaSettings,
        text: str,
        sources: Sequence[MediaSource],
        options: Mapping[str, Any],
        encode: Callable[[str], list[int]],
        between_pages: str = "",
    ) -> None:
        self.sources = sources
        self.media: list[Media] = []
        self._settings, self._encode, self._between_pages = settings, encode, between_pages
        self._options = settings.with_choices(settings.options, options, "mm_processor_kwargs")
        self._counts = Counter(source.kind for source in sources)
        self._check_counts()
        self._texts = self._split(text)

    def build(self) -> Prompt:
        for media in [self.read(source) for source in self.sources]:
            while media.preprocess_more():
                pass
        return self.finish()

    def read(self, source: MediaSource) -> Media:
        settings = self._settings
        options = settings.with_choices(self._options, dict(source.options), source.where)
        self.media.append(
            media := Clip(source, settings, options)
            if source.kind == "video"
            else Picture(source, settings, options, self._between_pages)
        )
        media.read()
        self._counts[source.kind] += media.count - 1
        self._check_counts()
        if (tokens := sum(each.least_tokens for each in self.media)) >= settings.max_tokens:
            kinds = " and ".join(f"{kind}s" for kind in self._counts)
            reason = f"its {kinds} alone take {tokens} tokens"
            advice = "Lower max_pixels, or send fewer."
            if "video" in self._counts:
                advice = "Lower max_pixels, max_video_pixels, fps or num_frames."
            raise too_long(reason, settings.max_tokens, "messages", advice=advice)
        return media

    def finish(self) -> Prompt:
        replacements = ["", *(media.replacement for media in self.media)]
        pairs = zip(replacements, self._texts, strict=True)
        token_ids = self._encode("".join(replacement + text for replacement, text in pairs))
        placed = self._place(token_ids)
        if not self._options.has_chosen_size:
            self._warn_if_slow()
        positions = None
        if self._settings.vision["position_axes"] > 1:
            pieces = [piece for media in self.media for piece in media.pieces]
            positions = _mrope_positions(len(token_ids), placed, pieces)
        return Prompt(token_ids, images=tuple(placed), positions=positions)

    def close(self) -> None:
        """For when the engine is done with the prompt."""
        for media in self.media:
            media.close()

    def _check_counts(self) -> None:
        for kind, count in self._counts.items():
            if count > (limit := self._settings.limits[kind]):
                raise RequestError(
                    f"the messages hold {count} {kind}s, and the limit is {limit} "
                    "(--limit-mm-per-prompt)",
                    "messages",
                )

    def _warn_if_slow(self) -> None:
        for media in self.media:
            sizes = [math.prod(piece.grid) for piece in media.pieces]
            name, tokens, cure = "An image", max(sizes), f"--max-pixels {MODEST_PIXELS}"
            if media.source.kind == "video":
                name, tokens, cure = (
                    "A video",
                    sum(sizes),
                    f"--max-video-pixels {3 * MODEST_PIXELS}",
                )
            if tokens > _MANY_TOKENS:
                logger.warning(
                    "%s takes %d tokens, which is slow. %s would shrink it.", name, tokens, cure
                )
                return

    def _split(self, text: str) -> list[str]:
        """The texts around the placeholders. None of them may hold a token that a piece fills."""
        vision, placeholders = self._settings.vision, self._settings.placeholders
        wanted = [placeholders[source.kind] for source in self.sources]
        marks = [vision["placeholder"], *wanted]
        if "video" in self._counts:
            marks.append(vision["video"]["token"])
        parts = re.split(f"({'|'.join(map(re.escape, dict.fromkeys(marks)))})", text)
        if (found := parts[1::2]) != wanted:
            mark = next((x for x in marks if found.count(x) != wanted.count(x)), wanted[0])
            raise RequestError(
                f"the prompt has {found.count(mark)} of {mark}, and needs {wanted.count(mark)} "
                "in the order of its files. Beside an image or a video, no text may hold it. Some "
                "templates take them only from the user.",
                "messages",
            )
        return parts[::2]

    def _place(self, token_ids: list[int]) -> list[PlacedImage]:
        placed, end = [], 0
        for media in self.media:
            for index, piece in enumerate(media.pieces):
                start = token_ids.index(media.token_id, end)
                end = start + math.prod(piece.grid)
                inputs = partial(media.tower_inputs, index)
                placed.append(PlacedImage(start, end, media.digests[index], inputs))
        # Gemma 3's token is not its placeholder, so the count of those has not found it.
        if not {media.token_id for media in self.media}.isdisjoint(token_ids[end:]):
            raise RequestError("beside an image, no text may hold the image token", "messages")
        return placed


def _mrope_positions(length: int, placed: list[PlacedImage], pieces: Sequence[Piece]) -> Array:
    """Time, row and column. Text counts on all three, and resumes past the highest so far."""
    positions = np.empty((length, 3), np.int32)
    end = origin = following = 0
    for image, piece in zip(placed, pieces, strict=True):
        if piece.time is None:
            origin = following + image.start - end
            positions[end : image.start] = np.arange(following, origin)[:, None]
        end, cells = image.end, np.indices((1, *piece.grid)).reshape(3, -1).T
        positions[image.start : end] = cells + np.array(
            [origin + (piece.time or 0), origin, origin]
        )
        following = positions[image.start : end].max() + 1
    positions[end:] = np.arange(following, following + length - end)[:, None]
    return positions
