"""Checks the arguments of `Engine` and of its methods."""

from collections.abc import Mapping
from typing import Annotated, Any, Self, TypeVar

import numpy as np
import torch
from pydantic import Field, model_validator

from grouptune.core.fields import Count, Multiple, NonNegative, Rate, Section, Steps, Text
from grouptune.core.image_settings import ImageSettings
from grouptune.core.validation import validate_settings
from grouptune.engine.settings import OptimizerSettings
from grouptune.models.settings import AdapterSettings, ModelSettings

S = TypeVar("S", bound=Section)


class EngineOptions(ModelSettings):
    """The keywords of `Engine`: those of a recipe's [model], and some more."""

    adapter: AdapterSettings | None
    optimizer: OptimizerSettings
    images: ImageSettings | None
    steps: Steps | None
    seed: Annotated[int, Field(ge=0)]
    keep_reference: bool
    token_budget: Annotated[int, Field(gt=0, le=10**9)] | None
    activation_checkpointing: bool
    shard: bool | None
    chat_template_kwargs: dict[str, Any]

    @model_validator(mode="after")
    def _refuse_idle_keys(self) -> Self:
        images = self.images or ImageSettings()
        if self.adapter and self.adapter.dropout:
            raise ValueError("adapter.dropout would do nothing: the engine runs without it, as the sampler does")
        if images.augment or images.boxes:
            raise ValueError("images.augment and images.boxes act on a recipe's data. Change the pictures in your loop")
        if self.optimizer.tower_learning_rate and images.tower == "frozen":
            raise ValueError('optimizer.tower_learning_rate needs images={"tower": "trained"}')
        return self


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


def checked(kind: type[S], arguments: Mapping[str, Any], /, **others: Any) -> S:
    """Validate a function's arguments as the settings class `kind`, and return them. Keywords override `arguments`."""
    own = {name: value for name, value in arguments.items() if name in kind.model_fields}
    return validate_settings(kind, _plain(own | others))


def _plain(value: Any) -> Any:
    """Convert tuples, NumPy's numbers, and torch's dtypes and devices to the values that a recipe has for them."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set):
        return [_plain(item) for item in value]
    if isinstance(value, torch.dtype | torch.device):
        return str(value).removeprefix("torch.")
    return value.item() if isinstance(value, np.generic) else value
