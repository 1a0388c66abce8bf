"""The keys of a [[rewards]] table."""

from typing import Annotated

from pydantic import Field

from grouptune.recipe.fields import Code, Location, NonNegative, Positive, Section, Tag, Text

GOLD_COLUMNS = {"label": "label", "math": "answer"}  # the column that each built-in reward reads by default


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
