"""Draws pictures to calibrate on: scenes with the statistics of photos, pages and charts."""

import random
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont

SIDE = 448
_WHITE = (255, 255, 255)


def draw(seed: int, words: Sequence[str]) -> Image.Image:
    choices = random.Random(seed)
    kinds = (_scene, _page, _scene, _chart)
    return kinds[seed % len(kinds)](choices, words)


def _scene(choices: random.Random, _: Sequence[str]) -> Image.Image:
    """A "dead leaves" picture: textured shapes of all sizes hide each other, as objects do."""
    picture, palette = _texture(choices), [_texture(choices) for _ in range(5)]
    for index in range(choices.choice((4, 20, 120))):
        mask, reach = Image.new("L", picture.size), SIDE / (2 + index) ** 0.7
        x, y = choices.uniform(0, SIDE), choices.uniform(0, SIDE)
        if choices.random() < 0.5:
            height = reach * choices.uniform(0.3, 1)
            ImageDraw.Draw(mask).ellipse((x - reach, y - height, x + reach, y + height), 255)
        else:
            corners = [(choices.gauss(x, reach), choices.gauss(y, reach)) for _ in range(4)]
            ImageDraw.Draw(mask).polygon(corners, 255)
        picture.paste(choices.choice(palette), mask=mask)
    return picture.filter(ImageFilter.GaussianBlur(choices.uniform(0, 1.5)))


def _texture(choices: random.Random) -> Image.Image:
    """Noise at every scale, about one colour."""
    noise = np.random.RandomState(choices.getrandbits(32))
    pixels = np.zeros((SIDE, SIDE, 3)) + _colour(choices)
    for cells in (2, 6, 20, 60, 200):
        coarse = Image.fromarray(noise.randn(cells, cells).astype(np.float32))
        shade = np.asarray(coarse.resize((SIDE, SIDE), Image.Resampling.BICUBIC))
        pixels += shade[..., None] * choices.uniform(0, 25) * noise.uniform(0.5, 1.5, 3)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def _page(choices: random.Random, words: Sequence[str]) -> Image.Image:
    paper, ink = choices.choice([(_WHITE, "black"), (_colour(choices), "white")])
    picture, size = Image.new("RGB", (SIDE, SIDE), paper), choices.choice((16, 24, 48))
    pen, font = ImageDraw.Draw(picture), ImageFont.load_default(size)
    for top in range(size, SIDE - size, size * 3 // 2):
        start = choices.randrange(len(words))
        pen.text((size, top), " ".join(words[start : start + SIDE // size // 3]), ink, font)
    return picture


def _chart(choices: random.Random, words: Sequence[str]) -> Image.Image:
    picture, bars = Image.new("RGB", (SIDE, SIDE), "white"), choices.randint(3, 7)
    pen, font, floor = ImageDraw.Draw(picture), ImageFont.load_default(16), SIDE - 40
    pen.line([(30, 20), (30, floor), (SIDE - 10, floor)], "black", 2)
    step = (SIDE - 50) // bars
    for left in range(40, 40 + bars * step, step):
        height = choices.randint(20, floor - 50)
        pen.rectangle((left, floor - height, left + step * 2 // 3, floor), _colour(choices))
        pen.text((left, floor - height - 20), str(height), "black", font)
        pen.text((left, floor + 8), choices.choice(words), "black", font)
    return picture


def _colour(choices: random.Random) -> tuple[int, int, int]:
    grey = choices.randint(50, 205)
    red, green, blue = (grey + choices.randint(-50, 50) for _ in range(3))
    return red, green, blue
