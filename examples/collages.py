"""The rows of the detection recipes: the photographs, and collages of their objects."""

import json
import random
from functools import cache
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageFilter

DATA = Path(__file__).resolve().parents[2] / "shared" / "data" / "detection"
HELD_OUT = 60
SIDE, GRID = 512, 8  # the model sees every picture as a square of this size, and writes its boxes on this grid
FADE = 10  # a pasted object fades into its background over twice this many pixels
LARGEST_OVERLAP = 0.1  # as a share of the smaller box
COLORS = ("red", "green", "blue", "yellow", "purple", "black")

Row = dict[str, Any]
Box = tuple[float, float, float, float]


def held_out() -> list[Row]:
    return _photographs()[:HELD_OUT]


def training() -> list[Row]:
    return _photographs()[HELD_OUT:]


def with_shapes(seed: int) -> list[Row]:
    """Eight rows about one picture: four objects, and four drawn shapes, which the model finds sooner."""
    rng = random.Random(seed)
    if not (made := _collage(rng, objects=4, sizes=(0.22, 0.42), surroundings=0)):
        return with_shapes(rng.getrandbits(64))
    picture, boxes = made
    canvas = ImageDraw.Draw(picture)
    for color in rng.sample(COLORS, 4):
        for size in (0.3, 0.22, 0.16, 0.12, 0.1):
            if place := _free_place((0, 0, rng.uniform(1, 2), rng.uniform(1, 2)), (0.6 * size, size), boxes, rng):
                break
        else:
            return with_shapes(rng.getrandbits(64))
        place, form = _on_grid(place), rng.choice(("circle", "square"))
        (canvas.ellipse if form == "circle" else canvas.rectangle)(place, color)
        boxes[f"{color} {form}"] = place
    return _rows(picture, boxes)


def lifelike(seed: int) -> list[Row]:
    """Three rows about one picture, whose objects are about as large as in the photographs."""
    rng = random.Random(seed)
    made = _collage(rng, objects=3, sizes=(0.2, 0.55), surroundings=50)
    return _rows(*made) if made else lifelike(rng.getrandbits(64))


@cache
def _photographs() -> list[Row]:
    rows = [json.loads(line) for line in (DATA / "train.jsonl").read_text().splitlines()]
    random.Random(0).shuffle(rows)
    return [{**row, "image": str(DATA / row["image"])} for row in rows]


def _rows(picture: Image.Image, boxes: dict[str, Box]) -> list[Row]:
    return [{"image": picture, "label": label, "bbox": list(_on_grid(box))} for label, box in boxes.items()]


def _collage(
    rng: random.Random, objects: int, sizes: tuple[float, float], surroundings: int
) -> tuple[Image.Image, dict[str, Box]] | None:
    """A training photograph with objects of others pasted in, and all their boxes by label. None if there is no room.

    Each object brings up to `surroundings` pixels along on each side, so that the seam does not give its box away.
    """
    own = rng.choice(training())
    picture, box = _turned(own, rng)
    boxes = {own["label"]: box}
    while len(boxes) < objects:
        other = rng.choice([row for row in training() if row["label"] not in boxes])
        photo, box = _turned(other, rng)
        if place := _free_place(box, sizes, boxes, rng):
            mask = Image.new("L", picture.size)
            canvas = ImageDraw.Draw(mask)
            if surroundings:
                canvas.rectangle(_grown(place, [FADE + rng.uniform(0, surroundings) for _ in place]), 255)
                for taken in boxes.values():
                    canvas.rectangle(_grown(taken, [FADE] * 4), 0)
            canvas.rectangle(_grown(place, [FADE] * 4), 255)
            pasted = Image.alpha_composite(picture.convert("RGBA"), _moved(photo, box, place))
            picture.paste(pasted, mask=mask.filter(ImageFilter.BoxBlur(FADE)))
            boxes[other["label"]] = place
        elif rng.random() < 0.1:
            return None
    return picture, boxes


def _turned(row: Row, rng: random.Random) -> tuple[Image.Image, Box]:
    """The photograph as a square, and its box. Cards and cells are turned at random, and all but cards mirrored."""
    photo = Image.open(row["image"]).convert("RGB").resize((SIDE, SIDE), Image.Resampling.BICUBIC)
    sides = [row["width"], row["height"]] * 2
    x1, y1, x2, y2 = (value * SIDE / side for value, side in zip(row["bbox"], sides, strict=True))
    if row["source"] != "cards" and rng.random() < 0.5:
        photo, x1, x2 = photo.transpose(Image.Transpose.FLIP_LEFT_RIGHT), SIDE - x2, SIDE - x1
    for _ in range(0 if row["source"] == "coco" else rng.randrange(4)):
        photo, x1, y1, x2, y2 = photo.transpose(Image.Transpose.ROTATE_90), y1, SIDE - x2, y2, SIDE - x1
    return photo, (x1, y1, x2, y2)


def _free_place(box: Box, sizes: tuple[float, float], taken: dict[str, Box], rng: random.Random) -> Box | None:
    """A random place for `box`, scaled to a share of the side within `sizes`, that hardly overlaps those taken."""
    scale = rng.uniform(*sizes) * SIDE / _area(box) ** 0.5
    width, height = min((box[2] - box[0]) * scale, SIDE), min((box[3] - box[1]) * scale, SIDE)
    for _ in range(50):
        x, y = rng.uniform(0, SIDE - width), rng.uniform(0, SIDE - height)
        place = (x, y, x + width, y + height)
        if all(_overlap(place, other) <= LARGEST_OVERLAP for other in taken.values()):
            return place
    return None


def _moved(photo: Image.Image, box: Box, place: Box) -> Image.Image:
    """`photo`, shifted and scaled so that `box` lies at `place`. It is transparent beyond its edges."""
    across, down = (box[2] - box[0]) / (place[2] - place[0]), (box[3] - box[1]) / (place[3] - place[1])
    matrix = (across, 0, box[0] - across * place[0], 0, down, box[1] - down * place[1])
    return photo.convert("RGBA").transform(photo.size, Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR)


def _area(box: Box) -> float:
    return max(box[2] - box[0], 0) * max(box[3] - box[1], 0)


def _overlap(a: Box, b: Box) -> float:
    return _area((max(a[0], b[0]), max(a[1], b[1]), min(a[2], b[2]), min(a[3], b[3]))) / min(_area(a), _area(b))


def _grown(box: Box, margins: list[float]) -> Box:
    return box[0] - margins[0], box[1] - margins[1], box[2] + margins[2], box[3] + margins[3]


def _on_grid(box: Box) -> Box:
    """The nearest box on the grid that has an area."""
    cell = SIDE / GRID
    x1, y1, x2, y2 = (round(value / cell) * cell for value in box)
    x1, y1 = min(x1, SIDE - cell), min(y1, SIDE - cell)
    return x1, y1, max(x2, x1 + cell), max(y2, y1 + cell)
