"""Every key of a recipe, with its type, range and default. docs/recipes.md explains them."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    PlainSerializer,
    PrivateAttr,
    ValidationInfo,
    model_validator,
)

from grouptune.recipe.extras import Extras

LONGEST_WAIT = 1e6  # seconds
DATA_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".xlsx", ".xlsm", ".parquet", ".txt")
# A name that ends in one of these is a file, even if it is missing. Any other dot may be part of a hub id.
FILE_SUFFIXES = (
    *DATA_SUFFIXES,
    *(".jinja", ".jinja2", ".j2", ".xls", ".xlsb", ".ods", ".numbers", ".arrow", ".feather", ".pq", ".pkl", ".pickle"),
    *(".gz", ".bz2", ".xz", ".zst", ".zip", ".tar", ".db", ".sqlite", ".xml", ".yaml", ".yml", ".toml", ".md", ".tab"),
    *(".dat", ".pdf", ".docx", ".html"),
)
GYM_PREFIX = "reasoning-gym:"
GOLD_COLUMNS = {"label": "label", "math": "answer"}  # the column that each built-in reward reads by default


def _path(value: str, info: ValidationInfo) -> str:
    folder = info.context["folder"] if info.context else Path()
    path = folder / os.path.expanduser(value)
    # A link keeps its own name, which says what kind of file it is.
    return os.path.normpath(os.path.join(os.path.realpath(path.parent), path.name))


def _path_or_hub_id(value: Any, info: ValidationInfo) -> Any:
    if not isinstance(value, str):
        return value
    could_be_hub_id = (
        value.count("/") <= 1 and not value.startswith((".", "/", "~")) and not value.lower().endswith(FILE_SUFFIXES)
    )
    path = _path(value, info)
    return value if could_be_hub_id and not os.path.exists(path) else path


def _without_escapes(path: Any) -> Any:
    if isinstance(path, str) and re.search(r"[\t\n]", path):  # as in "data\train.csv"
        raise ValueError(f"the path {path!r:.80} holds a control character. Write / for \\, or use single quotes")
    return path


def _text_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise ValueError(f'{name!r:.80} is not an encoding that Python knows, such as "cp1252" or "utf-16"') from None
    return name


def _template_text(text: str) -> str:
    if control := re.search(r"[\a\b\f\v][a-z]+", text):  # a TOML file's are found in its source, with the others
        raise ValueError(
            f"{control[0]!r:.40} starts with a control character. Keep a backslash with single quotes in TOML, "
            'or r"..." in Python'
        )
    return text


def is_address(value: Any) -> bool:
    return isinstance(value, str) and value.startswith(("http://", "https://", "ws://", "wss://"))


def is_generated(source: Any) -> bool:
    """True if a recipe's data source is a function, the name of one, or a task of reasoning-gym."""
    return callable(source) or (isinstance(source, str) and (".py:" in source or source.startswith(GYM_PREFIX)))


def _data_source(value: Any, info: ValidationInfo) -> Any:
    return _code_source(value, info) if is_generated(value) else _path_or_hub_id(value, info)


def _code_source(value: Any, info: ValidationInfo) -> Any:
    if isinstance(value, str) and ".py:" in value and not is_address(value):
        file, _, function = value.rpartition(":")
        return f"{_path(file, info)}:{function}"
    return value


def callable_name(function: Callable[..., Any]) -> str:
    inner = getattr(function, "func", function)  # a functools.partial has no name of its own
    return str(getattr(function, "__name__", getattr(inner, "__name__", type(inner).__name__)))


def _serialize_object(value: Any) -> str | None:
    """The text that stands for a function or for in-memory rows in a saved recipe. Text and None pass through."""
    if value is None or isinstance(value, str):
        return value
    return f"<function {callable_name(value)}>" if callable(value) else "<rows in memory>"


def _name_or_model(value: Any) -> Any:
    if value is not None and not (isinstance(value, str) and value) and not hasattr(value, "config"):
        raise ValueError(f"give a model's name or folder, not {value!r:.80}")
    return value


def _serialize_model(value: Any) -> str | None:
    return value if value is None or isinstance(value, str) else f"<model {value.config.name_or_path}>"


Text = Annotated[str, Field(min_length=1)]
Count = Annotated[int, Field(gt=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Pair = Annotated[tuple[Positive, Positive], Field(strict=False)]  # TOML has lists only
Tag = Annotated[str, Field(pattern=r"^[\w-]+$")]
Schedule = Literal[
    "constant",
    "linear",
    "cosine",
    "cosine_with_min_lr",
    "cosine_warmup_with_min_lr",
    "cosine_with_restarts",
    "polynomial",
    "inverse_sqrt",
    "warmup_stable_decay",
]
TemplateText = Annotated[Text, AfterValidator(_template_text)]
Location = Annotated[Text, AfterValidator(_path_or_hub_id)]
DataSource = Annotated[
    Any, AfterValidator(_without_escapes), AfterValidator(_data_source), PlainSerializer(_serialize_object)
]
SecondModel = Annotated[
    Any, AfterValidator(_name_or_model), AfterValidator(_path_or_hub_id), PlainSerializer(_serialize_model)
]
Code = Annotated[Text | Callable[..., Any], AfterValidator(_code_source), PlainSerializer(_serialize_object)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


class ModelSettings(Section):
    name: Location
    revision: Text | None = None
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    chat_template: Location | None = None
    quantization: Literal["4bit"] | None = None
    trust_remote_code: bool = False


class AdapterSettings(Section):
    rank: Count = 16
    alpha: Count = 32
    dropout: Fraction = 0.0
    target_modules: Text | Annotated[list[Text], Field(min_length=1)] = "all-linear"
    modules_to_save: list[Text] = []


class MessageTemplate(Section):
    role: Text
    content: Annotated[str, AfterValidator(_template_text)]


class DataSettings(Section):
    train: DataSource = None
    eval: DataSource = None
    source_kwargs: dict[str, Any] = {}
    subset: Text | None = None
    train_split: Text = "train"
    eval_split: Text = "test"
    delimiter: Annotated[str, Field(min_length=1, max_length=1)] | None = None
    encoding: Annotated[Text, AfterValidator(_text_encoding)] | None = None
    hold_out: Count | None = None
    train_rows: Count | None = None
    eval_rows: Count | None = None
    prompt: TemplateText | Annotated[list[MessageTemplate], Field(min_length=1)] | None = None
    completion: TemplateText | None = None
    chat_template_kwargs: dict[str, Any] = {}
    max_length: Count | None = None
    cut_prompts: bool = False
    balance: Text | None = None
    shuffle: bool = True
    seed: Annotated[int, Field(ge=0)] | None = None
    drop_last: bool = False
    text_column: Text = "text"
    train_on: Literal["auto", "all", "completion", "assistant"] = "auto"
    packing: bool = False

    @model_validator(mode="after")
    def _check_packing(self) -> Self:
        if self.packing and (self.balance or not self.max_length):
            raise ValueError("packing needs max_length, and cannot be combined with balance")
        return self

    @model_validator(mode="after")
    def _check_source_kwargs(self) -> Self:
        if self.source_kwargs and not is_generated(self.train) and not is_generated(self.eval):
            raise ValueError("source_kwargs is for rows from a function or from reasoning-gym")
        return self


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


class SamplingSettings(Section):
    group_size: Count = 8
    max_tokens: Count = 256
    temperature: Positive = 1.0
    top_k: Annotated[int, Field(ge=0)] = 0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    stop: list[Text] = []
    eval_temperature: NonNegative = 0.0
    eval_group_size: Count = 1
    batch_size: Count = 128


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


class EnvironmentSettings(Section):
    use: Code | None = None
    tools: list[Code] = []
    response_template: dict[str, Any] | None = None
    max_turns: Count = 8
    max_tokens: Count | None = None
    timeout: Annotated[float, Field(gt=0, le=LONGEST_WAIT)] = 60.0
    max_outage: NonNegative = 300.0
    threads: bool = True
    eval_episodes: Annotated[int, Field(gt=0, le=100_000)] | None = None
    eval_seed: Annotated[int, Field(ge=0, le=500_000)] = 0
    action_field: Text | None = None
    observation: Text | None = None

    @model_validator(mode="after")
    def _check_use_and_tools(self) -> Self:
        if self.use is None and not self.tools:
            raise ValueError("name an environment with 'use', or give 'tools'")
        if (self.action_field or self.observation) and not is_address(self.use):
            raise ValueError("action_field and observation are for an OpenEnv server, which 'use' names by its address")
        if bare := [tool for tool in self.tools if isinstance(tool, str) and ".py:" not in tool]:
            raise ValueError(f'name a tool as "file.py:function", not {bare[0]!r}')
        return self


class ObjectiveSettings(Section):
    loss: str = "dapo"
    beta: NonNegative = 0.0
    kl_times_ratio: bool = True
    baseline: Literal["mean", "leave_one_out"] = "mean"
    scale_rewards: Literal["group", "batch", "mean", "none"] = "group"
    standardise_each_reward: bool = False
    mask_truncated: bool = False
    resample_tries: Annotated[int, Field(ge=0)] = 0
    passes: Count = 1
    minibatches: Count = 1
    ratio: Literal["token", "sequence"] = "token"
    epsilon: NonNegative = 0.2
    epsilon_high: NonNegative | None = None
    delta: Positive | None = None
    off_policy_threshold: float | None = None
    sapo_temperatures: Pair = (1.0, 1.05)
    vespo_k: Pair = (2.0, 3.0)
    vespo_lambda: Pair = (3.0, 2.0)
    router_aux_loss_coef: NonNegative | None = None
    normalise_advantages: bool = False
    reward_range: Annotated[tuple[float, float], Field(strict=False)] | None = None


class PreferenceSettings(Section):
    loss: Text | Annotated[dict[Text, float], Field(min_length=1)] | None = None
    beta: Positive = 0.1
    reference: SecondModel = None
    label_smoothing: Fraction = 0.0
    f_divergence: Literal["reverse_kl", "forward_kl", "js_divergence", "alpha_divergence"] = "reverse_kl"
    f_alpha: float = 0.5
    ld_alpha: NonNegative | None = None
    weighting: bool = False
    discopop_tau: Positive = 0.05
    desirable_weight: NonNegative = 1.0
    undesirable_weight: NonNegative = 1.0
    center_rewards: NonNegative = 0.0


class DistillationSettings(Section):
    teacher: SecondModel = None
    answers: Literal["sampled", "given"] = "sampled"
    beta: Annotated[float, Field(ge=0, le=1)] = 1.0


class OptimizerSettings(Section):
    name: Literal["adamw", "adamw_8bit"] = "adamw"
    learning_rate: NonNegative = 1e-5
    tower_learning_rate: NonNegative | None = None
    connector_learning_rate: NonNegative | None = None
    schedule: Schedule = "constant"
    schedule_kwargs: dict[str, Any] = {}
    warmup_steps: NonNegative = 0
    weight_decay: NonNegative = 0.0
    adam_beta1: Fraction = 0.9
    adam_beta2: Fraction = 0.999
    adam_epsilon: Positive = 1e-8
    max_grad_norm: NonNegative = 1.0


class RunSettings(Section):
    steps: Count | None = None
    epochs: Positive | None = None
    prompts_per_step: Count = 8
    save_every: Count | Literal["epoch"] = 50
    keep_checkpoints: Count = 2
    eval_every: Count | Literal["epoch"] | None = None
    log_every: Count = 1
    keep_best: Text | None = None
    print_samples: Annotated[int, Field(ge=0)] = 0
    stop_on: list[str] = []
    diagnostics: bool = False
    activation_checkpointing: bool = False
    token_budget: Count | None = None
    shard: bool | Literal["auto"] = "auto"

    @model_validator(mode="after")
    def _check_steps_or_epochs(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("give steps or epochs, not both")
        return self


class Recipe(Section):
    method: Literal["grpo", "sft", "rloo", "dpo", "kto", "reward", "distill"] = "grpo"
    output_dir: Annotated[Text, AfterValidator(_without_escapes), AfterValidator(_path)]
    seed: Annotated[int, Field(ge=0)] = 0
    model: ModelSettings
    adapter: AdapterSettings | None = None
    data: DataSettings = DataSettings()
    environment: EnvironmentSettings | None = None
    images: ImageSettings = ImageSettings()
    sampling: SamplingSettings = SamplingSettings()
    rewards: list[RewardSettings] = []
    objective: ObjectiveSettings = ObjectiveSettings()
    preference: PreferenceSettings = PreferenceSettings()
    distillation: DistillationSettings = DistillationSettings()
    optimizer: OptimizerSettings = OptimizerSettings()
    run: RunSettings = RunSettings()
    _extras: Extras = PrivateAttr(Extras())

    @property
    def extras(self) -> Extras:
        return self._extras

    def with_extras(self, extras: Extras) -> Self:
        recipe = self.model_copy()
        recipe._extras = extras
        return recipe

    @property
    def data_seed(self) -> int:
        return self.seed if self.data.seed is None else self.data.seed

    @property
    def has_held_out(self) -> bool:
        generated = self.environment and self.environment.eval_episodes
        return self.data.eval is not None or self.data.hold_out is not None or bool(generated)

    @property
    def uses_rewards(self) -> bool:
        return self.method in ("grpo", "rloo")

    @property
    def samples_answers(self) -> bool:
        return self.uses_rewards or (self.method == "distill" and self.distillation.answers == "sampled")

    @property
    def max_episode_tokens(self) -> int:
        """The most tokens that the policy may generate in one episode."""
        environment, in_a_turn = self.environment, self.sampling.max_tokens
        return min(environment.max_tokens or 2**63, environment.max_turns * in_a_turn) if environment else in_a_turn

    @model_validator(mode="after")
    def _check_data_source(self) -> Self:
        environment = self.environment
        if "train" in self.data.model_fields_set:
            if environment and environment.eval_episodes:
                raise ValueError(
                    "environment.eval_episodes is for a recipe without rows; set data.eval or data.hold_out"
                )
        elif not environment or environment.use is None:
            raise ValueError("the key 'data.train' is missing")
        elif not self.run.steps or self.data.hold_out:
            raise ValueError("without data.train there are no rows to count epochs in or to hold out; set run.steps")
        return self

    @model_validator(mode="after")
    def _check_method_settings(self) -> Self:
        if self.environment and not self.samples_answers:
            raise ValueError('[environment] is for method = "grpo"')
        if self.uses_rewards and not self.rewards and not (self.environment and self.environment.use):
            raise ValueError(f"{self.method.upper()} needs at least one [[rewards]] table, or an environment")
        if self.uses_rewards and self.sampling.group_size < 2:
            raise ValueError("sampling.group_size: an answer is weighed against its group, which needs at least 2")
        if self.method == "distill" and self.distillation.teacher is None:
            raise ValueError("the key 'distillation.teacher' is missing")
        supervised = {"completion", "text_column", "train_on", "packing"} & self.data.model_fields_set
        if self.uses_rewards and supervised:
            raise ValueError(f'data.{min(supervised)} is for method = "sft"')
        if not self.images.boxes and any(reward.use in ("iou", "detection") for reward in self.rewards):
            raise ValueError("the rewards iou and detection need images.boxes, the column of the gold boxes")
        if self.optimizer.tower_learning_rate and self.images.tower == "frozen":
            raise ValueError('optimizer.tower_learning_rate needs images.tower = "trained"')
        if self.run.keep_best and not self.has_held_out:
            raise ValueError("run.keep_best needs held-out rows; set data.eval or data.hold_out")
        return self
