"""Every key of a recipe, with its type, range and default. docs/recipes.md explains them."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, PrivateAttr, model_validator

from grouptune.recipe.environment_settings import EnvironmentSettings
from grouptune.recipe.extras import Extras
from grouptune.recipe.fields import (
    Count,
    DataSource,
    Encoding,
    Epochs,
    Fraction,
    LocalPath,
    Location,
    MessageText,
    Multiple,
    NonNegative,
    Pair,
    Positive,
    Rate,
    Schedule,
    SecondModel,
    Section,
    Size,
    Steps,
    TemplateText,
    Text,
    Weight,
    is_generated,
)
from grouptune.recipe.reward_settings import RewardSettings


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


class MessageTemplate(Section):
    role: Text
    content: MessageText


class DataSettings(Section):
    train: DataSource = None
    eval: DataSource = None
    source_kwargs: dict[str, Any] = {}
    subset: Text | None = None
    train_split: Text = "train"
    eval_split: Text = "test"
    delimiter: Annotated[str, Field(min_length=1, max_length=1)] | None = None
    encoding: Encoding | None = None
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


class ObjectiveSettings(Section):
    loss: str = "dapo"
    beta: NonNegative = 0.0
    kl_times_ratio: bool = True
    baseline: Literal["mean", "leave_one_out"] = "mean"
    scale_rewards: Literal["group", "batch", "mean", "none"] = "group"
    standardise_each_reward: bool = False
    mask_truncated: bool = False
    resample_tries: Annotated[int, Field(ge=0, le=1_000_000)] = 0
    passes: Size = 1
    minibatches: Size = 1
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
    loss: Text | Annotated[dict[Text, Weight], Field(min_length=1)] | None = None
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
    learning_rate: Rate = 1e-5
    tower_learning_rate: Rate | None = None
    connector_learning_rate: Rate | None = None
    schedule: Schedule = "constant"
    schedule_kwargs: dict[str, Any] = {}
    warmup_steps: NonNegative = 0
    weight_decay: NonNegative = 0.0
    adam_beta1: Fraction = 0.9
    adam_beta2: Fraction = 0.999
    adam_epsilon: Positive = 1e-8
    max_grad_norm: NonNegative = 1.0


class RunSettings(Section):
    steps: Steps | None = None
    epochs: Epochs | None = None
    prompts_per_step: Size = 8
    save_every: Count | Literal["epoch"] = 50
    keep_checkpoints: Count = 2
    eval_every: Count | Literal["epoch"] | None = None
    log_every: Count = 1
    keep_best: Text | None = None
    print_samples: Annotated[int, Field(ge=0)] = 0
    report_to: list[Text] | Text = []
    project: Text = "grouptune"
    stop_on: list[str] = []
    diagnostics: bool = False
    activation_checkpointing: bool = False
    token_budget: Annotated[int, Field(gt=0, le=10**9)] | None = None
    shard: bool | Literal["auto"] = "auto"

    @model_validator(mode="after")
    def _check_steps_or_epochs(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("give steps or epochs, not both")
        return self


class Recipe(Section):
    method: Literal["grpo", "sft", "rloo", "dpo", "kto", "reward", "distill"] = "grpo"
    output_dir: LocalPath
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
