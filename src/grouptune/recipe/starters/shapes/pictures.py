"""Pictures of coloured shapes, with a row for each shape."""

import itertools
import random

from PIL import Image, ImageDraw

Box = tuple[int, int, int, int]

SIDE = 256
SMALLEST, LARGEST = 40, 104  # of a shape's width and height; the largest leaves room for the others
COLORS = ("red", "green", "blue", "yellow", "purple", "orange")
FORMS = ("ellipse", "rectangle", "triangle")
SHAPES = 3


def rows(seed: int) -> list[dict[str, object]]:
    """The rows have one picture, so a step that takes them all computes it once."""
    rng = random.Random(seed)
    picture = Image.new("RGB", (SIDE, SIDE), (rng.randint(190, 255), rng.randint(190, 255), rng.randint(190, 255)))
    canvas, found = ImageDraw.Draw(picture), []
    kinds = rng.sample(list(itertools.product(COLORS, FORMS)), SHAPES)
    for (color, form), box in zip(kinds, separate_boxes(rng), strict=True):
        left, top, right, bottom = box[0], box[1], box[2] - 1, box[3] - 1  # Pillow draws the last pixel too
        if form == "triangle":
            canvas.polygon([(left, bottom), (right, bottom), ((left + right) // 2, top)], color)
        else:
            getattr(canvas, form)((left, top, right, bottom), color)
        found.append({"image": picture, "label": f"{color} {form}", "bbox": list(box)})
    return found


def separate_boxes(rng: random.Random) -> list[Box]:
    """A box for each shape. No two overlap."""
    while True:
        boxes = [random_box(rng) for _ in range(SHAPES)]
        pairs = itertools.combinations(boxes, 2)
        if all(a[2] <= b[0] or b[2] <= a[0] or a[3] <= b[1] or b[3] <= a[1] for a, b in pairs):
            return boxes


def random_box(rng: random.Random) -> Box:
    width, height = rng.randint(SMALLEST, LARGEST), rng.randint(SMALLEST, LARGEST)
    left, top = rng.randint(0, SIDE - width), rng.randint(0, SIDE - height)
    return left, top, left + width, top + height
