"""Videos for tests."""

import base64
import io
from fractions import Fraction

import av
import numpy as np
from PIL import Image, ImageDraw

LOSSLESS = {"container": "mov", "codec": "png", "pixels": "rgb24"}


def encoded(
    frames, fps=10, container="mp4", codec="libx264", pixels="yuv420p", times=None, **options
):
    """`times` are in milliseconds. `turn` and `mirror` say how it is shown, as a phone does."""
    file, turn, mirror = io.BytesIO(), options.pop("turn", 0), options.pop("mirror", False)
    with av.open(file, "w", container, container_options=options.pop("muxer", {})) as output:
        stream = output.add_stream(codec, fps, options)
        encoder = stream.codec_context
        encoder.pix_fmt = pixels
        if times:
            stream.time_base = encoder.time_base = Fraction(1, 1000)
        if turn or mirror:
            stream.set_display_rotation(turn, hflip=mirror)
        for index, picture in enumerate(frames):
            values = np.asarray(picture)
            frame = av.VideoFrame.from_ndarray(values, "rgba" if values.shape[2] == 4 else "rgb24")
            if not index:
                encoder.width, encoder.height = frame.width, frame.height
            frame.pts = times[index] if times else index
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return file.getvalue()


def noisy_frames(count, width, height):
    return np.random.RandomState(count).randint(0, 256, (count, height, width, 3), np.uint8)


def moving_circle(count, width, height, colour="blue"):
    for index in range(count):
        frame, radius = Image.new("RGB", (width, height), "white"), height / 4
        centre = radius + (width - 2 * radius) * index / count, height / 2
        ImageDraw.Draw(frame).circle(centre, radius, colour)
        yield frame


def numbered_frames(count, width=64, height=48):
    """Each shows its number in binary stripes, which survive compression."""
    bits = np.arange(width) * 16 // width
    for number in range(count):
        row = ((number >> bits & 1) * 255).astype(np.uint8)
        yield np.tile(row[None, :, None], (height, 1, 3))


def number_on(frame):
    row = np.asarray(frame)[frame.height // 2, frame.width // 32 :: frame.width // 16, 1]
    return int((row > 127) @ (1 << np.arange(16)))


def video(content, **options):
    return {"type": "video", "video": content, **options}


def video_url(content):
    url = "data:video/mp4;base64," + base64.b64encode(content).decode()
    return {"type": "video_url", "video_url": {"url": url}}
