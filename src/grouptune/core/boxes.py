"""Parses, rescales and compares bounding boxes, each given by its corners as (x1, y1, x2, y2)."""

import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Box = tuple[float, float, float, float]
Size = tuple[int, int]  # width, height
# The keys under which data sets name the class of a box, beside its "bbox".
LABEL_KEYS = ("label", "labels", "category_name", "name", "names", "class", "classes", "category", "categories")

_NUMBER = r"\s*(-?\d{1,9}(?:\.\d{1,20})?)\s*"
# [x1, y1, x2, y2], or two corners as Qwen2-VL writes them: (x1,y1),(x2,y2)
WRITTEN_BOX = re.compile(rf"[\[(]{_NUMBER},{_NUMBER}(?:,|[\])]\s*,\s*[\[(]){_NUMBER},{_NUMBER}[\])]")


def find_boxes(text: str) -> list[Box]:
    """Return all the boxes that are written in a text."""
    return [(float(x1), float(y1), float(x2), float(y2)) for x1, y1, x2, y2 in WRITTEN_BOX.findall(text)]


def rescale(box: Box, source: Size, target: Size) -> Box:
    """Convert a box from the coordinates of one picture size to those of another."""
    x1, y1, x2, y2 = (value * target[axis % 2] / source[axis % 2] for axis, value in enumerate(box))
    return x1, y1, x2, y2


def overlaps(first: Sequence[Box], second: Sequence[Box]) -> NDArray[np.float64]:
    """Return the intersection over union of every pair of boxes from two lists. An inverted box counts as empty."""
    a, b = np.reshape(first, (-1, 1, 4)).astype(float), np.reshape(second, (1, -1, 4)).astype(float)
    shared = _area(np.maximum(a[..., :2], b[..., :2]), np.minimum(a[..., 2:], b[..., 2:]))
    union = _area(a[..., :2], a[..., 2:]) + _area(b[..., :2], b[..., 2:]) - shared
    return np.divide(shared, union, out=np.zeros_like(shared), where=union > 0)


def _area(low: NDArray[np.float64], high: NDArray[np.float64]) -> NDArray[np.float64]:
    return (high - low).clip(min=0).prod(-1)
