"""The keys of a [[rewards]] table."""

import warnings
from typing import Annotated, Any

from pydantic import Field

from grouptune.recipe.fields import Code, LocalPath, Location, NonNegative, Positive, Section, Tag, Text

GOLD_COLUMNS = {"label": "label", "math": "answer"}  # the column that each built-in reward reads by default

# pydantic's models have a deprecated method of this name.
warnings.filterwarnings("ignore", 'Field name "schema" in "RewardSettings" shadows')


class RewardSettings(Section):
    use: Code
    name: Text | None = None
    weight: float = 1.0
    tags: Annotated[list[Tag], Field(min_length=1)] = ["think", "answer"]
    column: Text | None = None
    tag: Tag = "answer"
    exact: bool = False
    timeout: Positive = 5.0
    free_tokens: Annotated[int, Field(ge=0)] = 0
    threshold: Annotated[float, Field(gt=0, le=1)] = 0.5
    count_cost: NonNegative = 0.5
    model: Location | None = None
    fields: list[Text] = []
    schema: LocalPath | dict[str, Any] | None = None  # type: ignore[assignment]

    @property
    def gold_column(self) -> str | None:
        return self.column or GOLD_COLUMNS.get(str(self.use))

    @property
    def field_columns(self) -> list[str]:
        """Those of `fields` that are columns. With a gold object in `column`, they are its keys instead."""
        return [] if self.use == "json" and self.column else self.fields
