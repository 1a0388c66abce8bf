"""The keys of [images], which both the data and the model read."""

from typing import Any, Literal, Self

from pydantic import model_validator

from grouptune.core.fields import (
    Count,
    NonNegative,
    Section,
    Text,
)


class ImageSettings(Section):
    column: str | None = None
    boxes: Text | None = None
    box_format: Literal["xyxy", "xywh"] | None = None
    grid: Count | None = None
    tower: Literal["frozen", "trained"] = "frozen"
    augment: list[Literal["horizontal_flip", "vertical_flip", "crop", "color"]] = []
    processor: dict[str, Any] = {}
    cache_gb: NonNegative = 4.0

    @model_validator(mode="after")
    def _check_box_format(self) -> Self:
        if self.boxes and not self.box_format:  # many boxes are valid either way, so a default could be misread
            raise ValueError('boxes needs box_format: "xyxy" for two corners, or "xywh" for a corner and a size')
        return self
