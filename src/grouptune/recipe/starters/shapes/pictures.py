"""Pictures of coloured shapes, with a row for each shape."""

import itertools
import random

from PIL import Image, ImageDraw

CELLS, CELL = 4, 128  # shapes lie on a grid of cells, so that a coordinate is one digit
COLORS = ("red", "green", "blue", "yellow", "purple", "black")
FORMS = ("circle", "square")


def rows(seed: int, shapes: int = 4) -> list[dict[str, object]]:
    """The rows have one picture, so a step that takes them all computes it once."""
    rng = random.Random(seed)
    picture = Image.new("RGB", (CELLS * CELL,) * 2, "white")
    canvas, found = ImageDraw.Draw(picture), []
    cells = rng.sample(list(itertools.product(range(CELLS), repeat=2)), shapes)
    for color, (x, y) in zip(rng.sample(COLORS, shapes), cells, strict=True):
        box, form = [CELL * x, CELL * y, CELL * (x + 1), CELL * (y + 1)], rng.choice(FORMS)
        draw = canvas.ellipse if form == "circle" else canvas.rectangle
        draw((box[0], box[1], box[2] - 1, box[3] - 1), color)  # Pillow draws the last pixel too
        found.append({"image": picture, "label": f"{color} {form}", "bbox": box})
    return found
