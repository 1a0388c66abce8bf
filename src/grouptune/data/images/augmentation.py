"""Flip, crop and recolour a training picture at random, and move its boxes with it."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageEnhance

from grouptune.core.boxes import Box, Size, rescale

SMALLEST_CROP = 0.6  # of each side
COLOR_CHANGE = 0.2  # the largest relative change
ENHANCERS = (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color)


@dataclass(frozen=True)
class Augmentation:
    """One random crop, flip and change of colour. The picture keeps its size, and so its number of tokens."""

    size: Size
    window: Box  # the part that is enlarged to the whole size
    flips: tuple[bool, bool]  # left with right, and top with bottom
    color_factors: tuple[float, ...]  # one for each of ENHANCERS, or none

    @classmethod
    def draw(cls, kinds: Collection[str], size: Size, boxes: Sequence[Box], rng: np.random.Generator) -> "Augmentation":
        """Draw a random change of the kinds in `images.augment` that leaves every box inside the picture."""
        window = _crop_window(size, boxes, rng) if "crop" in kinds else (0, 0, *size)
        across, down = (kind in kinds and rng.random() < 0.5 for kind in ("horizontal_flip", "vertical_flip"))
        factors = rng.uniform(1 - COLOR_CHANGE, 1 + COLOR_CHANGE, len(ENHANCERS)).tolist() if "color" in kinds else ()
        return cls(size, window, (across, down), tuple(factors))

    @property
    def can_recur(self) -> bool:
        """Return True if the change is only a flip, so that a later step may show the very same pixels."""
        return self.window == (0, 0, *self.size) and not self.color_factors

    def picture(self, load: Callable[[], Image.Image]) -> Image.Image:
        """Load a picture and apply this change to it."""
        photo = load().resize(self.size, Image.Resampling.BILINEAR, self.window)
        if self.flips[0]:
            photo = photo.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        if self.flips[1]:
            photo = photo.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
        for enhancer, factor in zip(ENHANCERS, self.color_factors, strict=False):
            photo = enhancer(photo).enhance(factor)
        return photo

    def box(self, box: Box) -> Box:
        """Return where a box of the original picture lies in the changed one."""
        (width, height), (left, top, right, bottom) = self.size, self.window
        across, down = width / (right - left), height / (bottom - top)
        x1, x2 = (min(max((x - left) * across, 0), width) for x in box[0::2])
        y1, y2 = (min(max((y - top) * down, 0), height) for y in box[1::2])
        if self.flips[0]:
            x1, x2 = width - x2, width - x1
        if self.flips[1]:
            y1, y2 = height - y2, height - y1
        return x1, y1, x2, y2


def _crop_window(size: Size, boxes: Sequence[Box], rng: np.random.Generator) -> Box:
    """Draw a random crop that has the picture's own proportions and holds every box whole."""
    corners = np.reshape([rescale(box, size, (1, 1)) for box in boxes], (-1, 2))
    low, high = corners.min(0, initial=1.0), corners.max(0, initial=0.0)
    side = rng.uniform(max(SMALLEST_CROP, *(high - low)), 1)
    earliest, latest = np.maximum(high - side, 0), np.minimum(low, 1 - side)
    left, top = (earliest + rng.random(2) * (latest - earliest)).clip(min=0).tolist()
    return rescale((left, top, min(left + side, 1), min(top + side, 1)), (1, 1), size)
