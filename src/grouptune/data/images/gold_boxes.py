"""Read a row's gold boxes and check them against its image, or write them in the model's coordinates."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

from grouptune.core.boxes import LABEL_KEYS, Box, Size, rescale
from grouptune.core.episodes import Image
from grouptune.core.errors import InputError
from grouptune.data.chat.messages import parse_written

OVERHANG = 1.0  # pixels; published boxes are rounded


def read_boxes(cell: Any, box_format: str, size: Size) -> tuple[Box, ...]:
    """Return the boxes in a cell as corners in pixels. Raise InputError for one that does not fit the image."""
    return tuple(_box(values, box_format, size) for values in _parse_cell(cell)[0])


def write_boxes(cell: Any, boxes: Sequence[Box], image: Image, with_labels: bool) -> str:
    """Return the JSON that the model should write for a cell's boxes, with any names of classes that the cell has."""
    written: list[Any] = [[round(value) for value in rescale(box, image.size, image.frame)] for box in boxes]
    if with_labels and len(labels := _labels(parse_written(cell))) == len(written):
        written = [{"bbox_2d": box, "label": label} for box, label in zip(written, labels, strict=True)]
    return json.dumps(written[0] if _parse_cell(cell)[1] else written, ensure_ascii=False)


def with_boxes(cell: Any, boxes: Sequence[Box], box_format: str) -> Any:
    """Return a copy of a cell with its boxes replaced by `boxes`, in the cell's original format."""
    if isinstance(cell, str):
        return json.dumps(with_boxes(parse_written(cell), boxes, box_format))
    if isinstance(cell, Mapping):
        return {**cell, "bbox": with_boxes(cell["bbox"], boxes, box_format)}
    values = [[x1, y1, x2, y2] if box_format == "xyxy" else [x1, y1, x2 - x1, y2 - y1] for x1, y1, x2, y2 in boxes]
    if _parse_cell(cell)[1]:
        return values[0]
    return [{**old, "bbox": new} if isinstance(old, Mapping) else new for old, new in zip(cell, values, strict=True)]


def _labels(cell: Any) -> list[str]:
    """Return the class names that a cell gives with its boxes. Numeric class ids are skipped."""
    if isinstance(cell, list):
        return [label for item in cell for label in _labels(item)]
    value = next((cell[key] for key in LABEL_KEYS if cell.get(key)), None) if isinstance(cell, Mapping) else None
    return [label for label in (value if isinstance(value, list) else [value]) if isinstance(label, str)]


def _parse_cell(cell: Any) -> tuple[list[Any], bool]:
    """Return a cell's boxes as a list, and whether the cell held just one bare box."""
    cell = parse_written(cell)
    if isinstance(cell, Mapping):  # the "objects" column of detection sets on the hub
        cell = cell.get("bbox", cell)
    if not isinstance(cell, list | tuple):
        raise InputError(f"gold boxes must be written as [x, y, x, y] or a list of such, not {cell!r:.60}")
    if cell and not isinstance(cell[0], list | tuple | Mapping):
        return [cell], True
    return [item.get("bbox", item) if isinstance(item, Mapping) else item for item in cell], False


def _box(values: Any, box_format: str, size: Size) -> Box:
    is_list = isinstance(values, list | tuple) and len(values) == 4
    if not is_list or not all(isinstance(value, int | float) and math.isfinite(value) for value in values):
        raise InputError(f"a gold box must be four numbers, not {values!r:.60}")
    (width, height), (x1, y1, x2, y2) = size, values
    if box_format == "xywh":
        x2, y2 = x1 + x2, y1 + y2
    box = f"the gold box {list(values)}, read as {box_format},"
    if max(values) <= 1:
        raise InputError(f"{box} seems to be in fractions of the image; give it in pixels")
    if x2 <= x1 or y2 <= y1:
        raise InputError(f"{box} has no area; check images.box_format")
    if min(x1, y1, width - x2, height - y2) < -OVERHANG:
        raise InputError(
            f"{box} lies outside its image, which is {width} x {height} when upright; check images.box_format"
        )
    return max(x1, 0), max(y1, 0), min(x2, width), min(y2, height)
