"""The keys of [sampling]."""

from typing import Annotated

from pydantic import Field

from grouptune.core.fields import (
    Count,
    Multiple,
    NonNegative,
    Positive,
    Section,
    Text,
)


class SamplingSettings(Section):
    group_size: Multiple = 8
    max_tokens: Count = 256
    temperature: Positive = 1.0
    top_k: Annotated[int, Field(ge=0)] = 0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    stop: list[Text] = []
    eval_temperature: NonNegative = 0.0
    eval_group_size: Multiple = 1
    batch_size: Count = 128
