"""When each of a video's frames is shown, and which packets it depends on."""

from array import array
from collections.abc import Sequence
from fractions import Fraction

import av
import numpy as np
from av.video.stream import VideoStream

from aotpack.runtime.inputs.images.errors import MediaError
from aotpack.runtime.inputs.images.video.container import packets_of
from aotpack.runtime.inputs.images.video.family import Timeline
from aotpack.runtime.targets import Array

MAX_SECONDS = 4 * 3600
MAX_FRAMES = 1_000_000
_JITTER_SECONDS = 0.02  # a frame may be this late, and still count as on time
_USUAL_FPS = 30


class PacketIndex:
    """Packets are counted, since a header may lack the length, as a browser's does.

    They are numbered in the file's order, which is not that in which they are shown.
    """

    def __init__(self, stream: VideoStream) -> None:
        container = stream.container
        assert stream.time_base and isinstance(container, av.container.InputContainer)
        _check_seconds(((container.duration or 0) - (container.start_time or 0)) / av.time_base)
        _check_frames(stream.frames)
        times, keys, shown, end = array("q"), array("i"), array("i"), -(1 << 63)
        for number, packet in enumerate(packets_of(stream)):
            _check_frames(number + 1)
            if packet.is_corrupt:
                raise MediaError(f"it is damaged or cut short at frame {number + 1}")
            times.append(packet.pts or 0)
            if packet.pts is None:  # a leftover from before the start, in a trimmed video
                continue
            if packet.is_keyframe:
                keys.append(number)
            if not packet.is_discard:  # which a trimmed video keeps, only to decode from
                shown.append(number)
                end = max(end, packet.pts + (packet.duration or 1))
        if len(times) < min(stream.frames, len(stream.index_entries)):
            raise MediaError(f"it is cut short, after {len(times)} of its {stream.frames} frames")
        if not shown or not keys:
            raise MediaError("it has no frame that can be decoded")
        self.times, self._keys = np.asarray(times), np.asarray(keys)  # the times are in ticks
        self._shown = np.asarray(shown)[np.argsort(self.times[shown], kind="stable")]
        self._tick = stream.time_base
        rate = stream.average_rate  # newer PyAV has a type of its own for it
        stated_fps = Fraction(rate.numerator, rate.denominator) if rate else None
        self.timeline = self._timeline(end, stated_fps)

    def packets_at(self, indices: Sequence[int]) -> Array:
        """Those that are on show at these frames of the timeline."""
        fps, times = self.timeline.fps, self.times[self._shown]
        seconds = np.array(indices) / fps + min(0.5 / fps, _JITTER_SECONDS)
        places = times.searchsorted(times[0] + seconds / float(self._tick), "right") - 1
        packets: Array = self._shown[places]
        return packets

    def needed_for(self, packets: Array) -> Array:
        """For each packet, whether it lies between one of these and its keyframe."""
        # By time, since a frame that follows a keyframe and is shown before it needs the last one.
        keys = self.times[self._keys].searchsorted(self.times[packets], "right") - 1
        is_needed = np.zeros(len(self.times), bool)
        for key, packet in zip(self._keys[keys.clip(0)], packets, strict=True):
            is_needed[key : max(key, packet) + 1] = True
        return np.trim_zeros(is_needed, "b")

    def _timeline(self, end: int, stated_fps: Fraction | None) -> Timeline:
        times = self.times[self._shown]
        frames, seconds = len(self._shown), (end - int(times[0])) * self._tick
        _check_seconds(float(seconds))
        gaps = np.diff(times)
        shortest = int(gaps.min(where=gaps > 0, initial=end - times[0])) * self._tick
        if (dense := int(seconds * min(1 / shortest, Fraction(_USUAL_FPS)))) > 1.5 * frames:
            frames = dense  # at its average rate, a screen's recording would lose brief scenes
        elif stated_fps and abs(seconds * stated_fps - frames) < 0.5:
            seconds = frames / stated_fps  # which is exact, where times are rounded
        return Timeline(frames, float(frames / seconds), float(seconds))


def _check_seconds(seconds: float) -> None:
    if seconds > MAX_SECONDS:
        raise MediaError(f"it lasts {seconds:,.0f} seconds, and the limit is {MAX_SECONDS:,}")


def _check_frames(count: int) -> None:
    if count > MAX_FRAMES:
        raise MediaError(f"it has more frames than the limit of {MAX_FRAMES:,}")
