"""Pictures for tests, and the forms that they travel in."""

import base64
import io

import numpy as np
from PIL import Image, ImageDraw, ImageFont


def noise(width, height, seed=0):
    return Image.fromarray(
        np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    )


def garden_sign():
    sign = Image.new("RGB", (512, 384), "white")
    ImageDraw.Draw(sign).text((70, 130), "GARDEN", "black", ImageFont.load_default(90))
    return sign


def blue_circle():
    shape = Image.new("RGB", (512, 384), "white")
    ImageDraw.Draw(shape).ellipse((130, 70, 380, 320), "blue")
    return shape


def saved(image, kind="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def data_url(content):
    content = content if isinstance(content, bytes) else saved(content)
    return "data:image/png;base64," + base64.b64encode(content).decode()


def user(*contents):
    """A conversation of one message. A string is text, a dict a part, and the rest images."""
    return [{"role": "user", "content": [_part(content) for content in contents]}]


def _part(content):
    if isinstance(content, str):
        return {"type": "text", "text": content}
    return content if isinstance(content, dict) else {"type": "image", "image": content}


def asking_about(url, question="What is it?"):
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    return [{"role": "user", "content": parts}]


def about(*urls, **fields):
    """The body of a chat request with nothing but these images."""
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    return {"messages": [{"role": "user", "content": parts}], "max_tokens": 2} | fields
