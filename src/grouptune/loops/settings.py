"""The checked forms of the arguments that `Engine` takes beside a recipe's tables."""

from typing import Annotated, Any

from pydantic import Field

from grouptune.core.fields import Count, Multiple, NonNegative, Rate, Section, Steps, Text


class EngineOptions(Section):
    """The keywords of `Engine` that belong to none of a recipe's tables."""

    seed: Annotated[int, Field(ge=0)]
    steps: Steps | None
    keep_reference: bool
    token_budget: Annotated[int, Field(gt=0, le=10**9)] | None
    activation_checkpointing: bool
    shard: bool | None
    chat_template_kwargs: dict[str, Any]


class SampleOptions(Section):
    """The keywords of `Engine.sample`."""

    n: Multiple
    max_tokens: Count
    temperature: NonNegative
    top_k: Annotated[int, Field(ge=0)]
    top_p: Annotated[float, Field(gt=0, le=1)]
    min_p: Annotated[float, Field(ge=0, le=1)]
    stop: list[Text]
    batch_size: Count


class StepOptions(Section):
    """The keywords of `Engine.step`."""

    learning_rate: Rate | None
