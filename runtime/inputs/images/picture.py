"""An image, or a document that gives one image for each page."""

from collections.abc import Iterator, Sequence

from PIL.Image import Image

from aotpack.runtime.inputs.images.decode import decode, is_document, page_count, read_header
from aotpack.runtime.inputs.images.errors import MediaError
from aotpack.runtime.inputs.images.media import ALLOCATOR_SLACK, Media, resizing_memory
from aotpack.runtime.inputs.images.pages import chosen_pages
from aotpack.runtime.inputs.images.settings import MediaOptions, MediaSettings
from aotpack.runtime.inputs.messages import MediaSource
from aotpack.runtime.targets import Array


class Picture(Media):
    def __init__(
        self, source: MediaSource, settings: MediaSettings, options: MediaOptions, between: str
    ) -> None:
        """`between` is the text that goes between two pages."""
        super().__init__(source)
        self._settings, self._options, self._between = settings, options, between
        self._layout = settings.bounded(settings.family.layout, options.pixels)
        self.token_id = settings.vision["token_id"]

    def tower_inputs(self, index: int) -> dict[str, Array]:
        return self._settings.family.tower_inputs(self.pieces[index])

    def _read(self) -> Iterator[None]:
        value, limit = self.source.value, self._settings.limits["image"]
        data = value if isinstance(value, Image) else self._settings.policy.read(value)
        self.file_bytes = len(data) if isinstance(data, bytes) else 0
        pages = [0]
        if isinstance(data, bytes) and is_document(data):
            pages = chosen_pages(self._options.pages, page_count(data))
        self.count = len(pages)
        if self.count > limit:
            raise MediaError(
                f"it gives {self.count} pages, and the limit is {limit} images "
                f"(--limit-mm-per-prompt). Choose some with `pages`, such as 1-{limit}."
            )
        for page in pages:
            self._budget(*read_header(data, page))
        return self._preprocess(data, pages)

    def _budget(self, size: tuple[int, int], decoding_bytes: int) -> None:
        # A PNG may state its orientation after its pixels, so both are allowed for.
        stored, turned = self._layout(size), self._layout(size[::-1])
        pixels = max(stored.pixels, turned.pixels)
        self.least_tokens += min(stored.tokens, turned.tokens)
        self.piece_bytes += 3 * pixels
        peak = max(decoding_bytes, resizing_memory(size, stored.size, pixels)) * ALLOCATOR_SLACK
        # A reader may copy the file, and so may we.
        self.working_bytes = max(self.working_bytes, int(peak) + 2 * self.file_bytes)

    def _preprocess(self, data: bytes | Image, pages: Sequence[int]) -> Iterator[None]:
        for page in pages:
            if self.pieces:
                yield
                self.replacement += self._between
            self._add_page(decode(data, page))

    def _add_page(self, image: Image) -> None:
        family, token = self._settings.family, self._settings.vision["placeholder"]
        self._add(*family.preprocess(image, self._layout(image.size), token))
