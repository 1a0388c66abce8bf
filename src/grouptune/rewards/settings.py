"""The keys of a [[rewards]] table."""

import re
import warnings
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, Field, ValidationInfo, ValidatorFunctionWrapHandler, field_validator

from grouptune.core.fields import LONGEST_WAIT, Code, LocalPath, Location, NonNegative, Positive, Section, Tag, Text

T = TypeVar("T")

# The column that each built-in reward reads by default.
GOLD_COLUMNS = {"label": "label", "math": "answer", "match": "answer", "tests": "tests"}
SECRET_OPTION = re.compile(r"(api.?key|secret|password|authorization|(access|api|auth|bearer|hf).?token)$", re.I)

# pydantic's models have a deprecated method of this name.
warnings.filterwarnings("ignore", 'Field name "schema" in "RewardSettings" shadows')


def _without_secrets(options: Mapping[str, Any]) -> Mapping[str, Any]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            _without_secrets(value)
        elif isinstance(value, str) and SECRET_OPTION.search(str(name)):
            raise ValueError(f"{name!r} would be saved with the run. Keep a secret in an environment variable")
    return options


def _variable_name(name: str) -> str:
    if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", name):  # it may be the key, and so is not shown
        raise ValueError('give the name of the variable that holds the key, in capitals, such as "OPENAI_API_KEY"')
    return name


class RewardSettings(Section):
    use: Code
    name: Text | None = None
    weight: float = 1.0
    tags: Annotated[list[Tag], Field(min_length=1)] = ["think", "answer"]
    column: Text | None = None
    tag: Tag = "answer"
    exact: bool = False
    timeout: Positive = 5.0  # see `time_limit`
    free_tokens: Annotated[int, Field(ge=0)] = 0
    threshold: Annotated[float, Field(gt=0, le=1)] = 0.5
    count_cost: NonNegative = 0.5
    model: Location | None = None
    fields: list[Text] = []
    schema: LocalPath | dict[str, Any] | None = None  # type: ignore[assignment]
    compare: Literal["exact", "words", "f1"] = "exact"
    pattern: Text | None = None
    memory_mb: Annotated[int, Field(ge=64, le=2**30)] = 1024
    base_url: Text | None = None
    api_key_env: Annotated[str, AfterValidator(_variable_name)] | None = None
    rubric: Text | None = None
    scale: Annotated[tuple[float, float], Field(strict=False)] = (0.0, 10.0)  # TOML has lists only
    options: Annotated[dict[str, Any], AfterValidator(_without_secrets)] = {}
    per_answer: bool = False
    concurrency: Annotated[int, Field(gt=0, le=1000)] | None = None
    retries: Annotated[int, Field(ge=0, le=100)] | None = None

    @field_validator("model", mode="wrap")
    @classmethod
    def _keep_a_servers_name(cls, name: Any, as_location: ValidatorFunctionWrapHandler, info: ValidationInfo) -> Any:
        """A judge's model, such as "accounts/me/models/mine", is no path."""
        location = as_location(name)
        return name if info.data.get("use") == "judge" else location

    def time_limit(self, default: T) -> float | T:
        """The recipe's `timeout`, or the reward's own default if it sets none."""
        return min(self.timeout, LONGEST_WAIT) if "timeout" in self.model_fields_set else default

    @property
    def gold_column(self) -> str | None:
        if self.use == "match" and self.pattern and self.compare == "exact":
            return self.column  # a pattern alone needs no gold
        return self.column or GOLD_COLUMNS.get(str(self.use))

    @property
    def field_columns(self) -> list[str]:
        """Those of `fields` that are columns. With a gold object in `column`, they are its keys instead."""
        return [] if self.use == "json" and self.column else self.fields
