"""The images that a vision model is verified on."""

import numpy as np
from PIL import Image, ImageDraw

CAPTION = (
    "\nThe picture shows a red circle, a blue square and a green line, on a background that fades "
    "from dark to light. The square is to the right of the circle, and lower down."
)


def draw_picture() -> Image.Image:
    """Not square, not symmetric, and larger than an attention window."""
    picture = Image.linear_gradient("L").resize((230, 170)).convert("RGB")
    pen = ImageDraw.Draw(picture)
    pen.ellipse((15, 20, 105, 110), fill=(220, 30, 30))
    pen.rectangle((130, 70, 205, 145), fill=(30, 60, 210))
    pen.line((10, 160, 220, 15), fill=(30, 170, 60), width=5)
    return picture


def draw_large_picture() -> Image.Image:
    """0.63 megapixels. As in a photo, part of it is smooth and part has fine detail."""
    pixels = np.array(draw_picture().resize((920, 680)))
    grain = np.random.RandomState(0).randint(-40, 41, pixels[340:].shape)
    pixels[340:] = (pixels[340:] + grain).clip(0, 255)
    return Image.fromarray(pixels)
