"""Every key of a recipe, with its type, range and default. docs/recipes.md explains them."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    PlainSerializer,
    ValidationInfo,
    model_validator,
)

DATA_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".txt")
BUILT_IN_REWARD_KEYS = {"format": {"tags"}, "label": {"column", "tag", "exact"}}


def _path(value: str, info: ValidationInfo) -> str:
    folder = info.context["folder"] if info.context else Path()
    path = folder / os.path.expanduser(value)
    # A link keeps its own name, which says what kind of file it is.
    return os.path.normpath(os.path.join(os.path.realpath(path.parent), path.name))


def _path_or_hub_id(value: Any, info: ValidationInfo) -> Any:
    if not isinstance(value, str):
        return value
    could_be_hub_id = (
        value.count("/") <= 1
        and not value.startswith((".", "/", "~"))
        and not value.lower().endswith((*DATA_SUFFIXES, ".jinja"))
    )
    path = _path(value, info)
    return value if could_be_hub_id and not os.path.exists(path) else path


def _reward_source(value: Any, info: ValidationInfo) -> Any:
    if isinstance(value, str) and ".py:" in value:
        file, _, function = value.rpartition(":")
        return f"{_path(file, info)}:{function}"
    return value


def callable_name(function: Callable[..., Any]) -> str:
    inner = getattr(function, "func", function)  # a functools.partial has no name of its own
    return str(getattr(function, "__name__", getattr(inner, "__name__", type(inner).__name__)))


def _storable(value: Any) -> str | None:
    """What a saved recipe says of a Python object."""
    if value is None or isinstance(value, str):
        return value
    return f"<function {callable_name(value)}>" if callable(value) else "<rows in memory>"


Text = Annotated[str, Field(min_length=1)]
Count = Annotated[int, Field(gt=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Tag = Annotated[str, Field(pattern=r"^[\w-]+$")]
Location = Annotated[Text, AfterValidator(_path_or_hub_id)]
DataSource = Annotated[Any, AfterValidator(_path_or_hub_id), PlainSerializer(_storable)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


class ModelSettings(Section):
    name: Location
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    chat_template: Location | None = None


class MessageTemplate(Section):
    role: Text
    content: str


class DataSettings(Section):
    train: DataSource
    eval: DataSource = None
    subset: Text | None = None
    train_split: Text = "train"
    eval_split: Text = "test"
    delimiter: Annotated[str, Field(min_length=1, max_length=1)] | None = None
    train_rows: Count | None = None
    eval_rows: Count | None = None
    prompt: Text | Annotated[list[MessageTemplate], Field(min_length=1)] | None = None
    completion: Text | None = None
    chat_template_kwargs: dict[str, Any] = {}
    max_length: Count | None = None
    balance: Text | None = None
    shuffle: bool = True


class SamplingSettings(Section):
    group_size: Annotated[int, Field(ge=2)] = 8
    max_tokens: Count = 256
    temperature: Positive = 1.0
    top_k: Annotated[int, Field(ge=0)] = 0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    stop: list[Text] = []
    eval_temperature: NonNegative = 0.0
    batch_size: Count = 128


class RewardSettings(Section):
    use: Annotated[Text | Callable[..., Any], AfterValidator(_reward_source), PlainSerializer(_storable)]
    name: Text | None = None
    weight: float = 1.0
    tags: Annotated[list[Tag], Field(min_length=1)] = ["think", "answer"]
    column: Text = "label"
    tag: Tag = "answer"
    exact: bool = False

    @model_validator(mode="after")
    def _has_only_its_own_keys(self) -> Self:
        for owner, keys in BUILT_IN_REWARD_KEYS.items():
            if self.use != owner and (stray := keys & self.model_fields_set):
                raise ValueError(f"{min(stray)!r} is a key of the built-in reward {owner!r} only")
        return self


class ObjectiveSettings(Section):
    loss: Literal["grpo", "dapo", "dr_grpo"] = "dapo"
    beta: NonNegative = 0.0


class OptimizerSettings(Section):
    learning_rate: NonNegative = 1e-5
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    warmup_steps: Annotated[int, Field(ge=0)] = 0
    weight_decay: NonNegative = 0.0
    adam_beta1: Fraction = 0.9
    adam_beta2: Fraction = 0.999
    adam_epsilon: Positive = 1e-8
    max_grad_norm: NonNegative = 1.0


class RunSettings(Section):
    steps: Count | None = None
    epochs: Positive | None = None
    prompts_per_step: Count = 8
    save_every: Count = 50
    keep_checkpoints: Count = 2
    eval_every: Count | None = None
    token_budget: Count | None = None

    @model_validator(mode="after")
    def _has_one_length(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("give steps or epochs, not both")
        return self


class Recipe(Section):
    method: Literal["grpo", "sft"] = "grpo"
    output_dir: Annotated[Text, AfterValidator(_path)]
    seed: Annotated[int, Field(ge=0)] = 0
    model: ModelSettings
    data: DataSettings
    sampling: SamplingSettings = SamplingSettings()
    rewards: list[RewardSettings] = []
    objective: ObjectiveSettings = ObjectiveSettings()
    optimizer: OptimizerSettings = OptimizerSettings()
    run: RunSettings = RunSettings()

    @model_validator(mode="after")
    def _suits_the_method(self) -> Self:
        if self.method == "grpo" and not self.rewards:
            raise ValueError("GRPO needs at least one [[rewards]] table")
        if self.method == "grpo" and self.data.completion:
            raise ValueError('data.completion is for method = "sft"; GRPO samples its completions')
        return self
