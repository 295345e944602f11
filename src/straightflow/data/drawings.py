"""The demo's images, generated procedurally so that it needs no download."""

import colorsys
import random

import numpy as np
from PIL import Image, ImageDraw

SIDE = 24
OVERSAMPLING = 4


def drawings(count: int = 8000) -> np.ndarray:
    """Return landscapes with a sky, a sun, a mountain and a field, as uint8 (count, 24, 24, 3)."""
    uniform = random.Random(0).uniform
    side = SIDE * OVERSAMPLING

    def make_color(hue: float, saturation: float, value: float) -> tuple[int, ...]:
        return tuple(round(255 * c) for c in colorsys.hsv_to_rgb(hue % 1, saturation, value))

    def draw_landscape() -> np.ndarray:
        brightness = uniform(0.3, 1)
        image = Image.new("RGB", (side, side), make_color(uniform(0.52, 1.05), 0.45, brightness))
        draw = ImageDraw.Draw(image)
        sun_center = (side * uniform(0.15, 0.85), side * uniform(0.15, 0.35))
        draw.circle(sun_center, side * uniform(0.09, 0.14), make_color(0.13, brightness - 0.2, 1))
        horizon_y = side * uniform(0.7, 0.82)
        peak_x = side * uniform(0.2, 0.8)
        half_width = side * uniform(0.3, 0.5)
        peak = (peak_x, side * uniform(0.3, 0.5))
        vertices = [(peak_x - half_width, horizon_y), peak, (peak_x + half_width, horizon_y)]
        draw.polygon(vertices, make_color(0.66, 0.4, 0.45 * brightness))
        field_color = make_color(uniform(0.16, 0.42), 0.7, 0.75 * brightness)
        draw.rectangle((0, horizon_y, side, side), field_color)
        return np.asarray(image.reduce(OVERSAMPLING))

    return np.stack([draw_landscape() for _ in range(count)])
