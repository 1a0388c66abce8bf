"""What is saved of a group's images, for the report."""

import base64
import io
from collections.abc import Sequence

from grouptune.boxes import Box, rescale
from grouptune.episodes import Image

LONGEST_SIDE = 256


def thumbnail(image: Image) -> str:
    """A small JPEG in base64."""
    photo, file = image.load(), io.BytesIO()
    photo.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    photo.info.clear()  # a comment or a colour profile would be carried over
    photo.save(file, "JPEG", quality=70)
    return base64.b64encode(file.getvalue()).decode()


def fractions(boxes: Sequence[Box], image: Image) -> list[list[float]]:
    return [[round(value, 4) for value in rescale(box, image.size, (1, 1))] for box in boxes]
