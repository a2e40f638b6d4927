"""What a vision family provides in order to take video."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from PIL.Image import Image

from aotpack.runtime.inputs.images.family import Layout, Piece, PixelRange
from aotpack.runtime.params.video import VideoOptions
from aotpack.runtime.targets import Array


class Timeline(NamedTuple):
    """A video as if its rate were constant: frame i is the one on show at i / fps."""

    frames: int
    fps: float
    seconds: float


class VideoFamily(Protocol):
    """An instance plans one video."""

    indices: Sequence[int]  # of the frames that it wants, in order

    def __init__(
        self, settings: Mapping[str, Any], timeline: Timeline, options: VideoOptions
    ) -> None: ...

    def layout(self, size: tuple[int, int], pixels: PixelRange) -> Layout:
        """The size and the range are of one frame. The layout's pixels and tokens are of all."""

    def resize(self, frame: Image, layout: Layout) -> Image: ...

    def arrange(self, frames: Array, token: str) -> tuple[list[Piece], str]:
        """The pieces of the resized frames, and the text that stands for them."""

    def tower_inputs(self, piece: Piece) -> dict[str, Array]: ...
