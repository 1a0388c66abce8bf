"""The keys of [model] and [adapter]."""

from typing import Annotated, Literal

from pydantic import Field

from grouptune.core.fields import (
    Count,
    Fraction,
    Location,
    Multiple,
    Section,
    Text,
)


class ModelSettings(Section):
    name: Location
    revision: Text | None = None
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    chat_template: Location | None = None
    quantization: Literal["4bit"] | None = None
    trust_remote_code: bool = False


class AdapterSettings(Section):
    rank: Multiple = 16
    alpha: Count = 32
    dropout: Fraction = 0.0
    target_modules: Text | Annotated[list[Text], Field(min_length=1)] = "all-linear"
    modules_to_save: list[Text] = []
