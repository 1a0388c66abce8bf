"""The keys of a recipe's [images] table."""

from typing import Any, Literal, Self

from pydantic import model_validator

from grouptune.core.fields import Count, NonNegative, Section, Text


class ImageSettings(Section):
    """How pictures and their boxes are read from the rows and shown to the model."""

    column: str | None = None
    """The column with the pictures, if it is not `images` or `image`. `""` leaves such a column out."""
    expected: bool = False
    """Says that an environment, a tool or an agent will show images although the rows have none. Only a model that
    reads images on the padded path needs this."""
    boxes: Text | None = None
    """The column with the gold boxes."""
    box_format: Literal["xyxy", "xywh"] | None = None
    """How the gold boxes are written: `"xyxy"` for two corners, or COCO's `"xywh"`. Required with `boxes`."""
    grid: Count | None = None
    """The model writes coordinates from 0 to this number. Without it, the model's family decides."""
    tower: Literal["frozen", "trained"] = "frozen"
    """Whether the vision tower is trained too. With an `[adapter]`, a trained tower gets LoRA."""
    augment: list[Literal["horizontal_flip", "vertical_flip", "crop", "color"]] = []
    """Random changes to make to the training pictures."""
    processor: dict[str, Any] = {}
    """Options of the model's image processor, such as `{ max_pixels = 401408 }`. They are saved with the result."""
    cache_gb: NonNegative = 4.0
    """The gigabytes of disk for a frozen tower's cached outputs. 0 keeps none."""

    @model_validator(mode="after")
    def _check_box_format(self) -> Self:
        if self.boxes and not self.box_format:  # many boxes are valid either way, so a default could be misread
            raise ValueError('boxes needs box_format: "xyxy" for two corners, or "xywh" for a corner and a size')
        return self
