"""Defines the config of each trainer, with TRL's option names and defaults."""

import inspect
import os
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Self

import numpy as np
import torch
from transformers import TrainingArguments

from grouptune.core.errors import InputError, suggestion
from grouptune.engine.parallel.launchers import launched_on_cpu, launched_world_size, load_weights_on_every_worker
from grouptune.trl.configs.fsdp import review_launcher
from grouptune.trl.configs.options import given_options, ignored, review

LIBRARIES = ("grouptune.", "trl.", "transformers.")
RENAMED = {
    "evaluation_strategy": "eval_strategy",
    "no_cuda": "use_cpu",
    "max_seq_length": "max_length",
    "wandb_log_unique_prompts": "log_unique_prompts",
}


@dataclass
class Config(TrainingArguments):
    """Holds the options of all trainers. It is a `TrainingArguments`, as transformers' callbacks expect."""

    _VALID_DICT_FIELDS: ClassVar = [*TrainingArguments._VALID_DICT_FIELDS, "model_init_kwargs"]

    logging_steps: float = 10
    bf16: bool | None = None  # None: where the hardware is fast at it
    model_init_kwargs: dict[str, Any] | str | None = None
    trust_remote_code: bool = False
    router_aux_loss_coef: float | None = None
    pad_to_multiple_of: str | None = ignored("auto")  # or a number. With int in the type, parsers fail on the default

    # From earlier versions of transformers.
    evaluation_strategy: str | None = None
    warmup_ratio: float | None = None
    no_cuda: bool | None = None
    logging_dir: str | None = None
    overwrite_output_dir: bool = ignored(False)
    save_safetensors: bool = ignored(True)
    group_by_length: bool = ignored(False)

    def __new__(cls, *_: Any, **options: Any) -> Self:
        known = inspect.signature(cls.__init__).parameters  # a script's subclass may have its own
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in known.values())
        if unknown := [name for name in options if name not in known and not takes_any]:
            raise InputError(f"{cls.__name__} has no option {unknown[0]!r}. {suggestion(unknown[0], known)}")
        return super().__new__(cls)

    def __post_init__(self) -> None:
        # A sweep may hand over NumPy's numbers.
        for name, value in vars(self).items():
            if isinstance(value, np.generic):
                setattr(self, name, value.item())
        self.review(announce=True)
        for old, new in RENAMED.items():
            if getattr(self, old, None) is not None:
                setattr(self, new, getattr(self, old))
        if self.warmup_ratio:  # below 1, warmup_steps is a share
            self.warmup_steps: float = self.warmup_steps or min(self.warmup_ratio, 1 - 1e-9)
        if self.logging_dir:
            os.environ["TENSORBOARD_LOGGING_DIR"] = os.fspath(self.logging_dir)
        review_launcher()
        # Without a GPU, transformers would take each of several workers for the only one.
        if launched_on_cpu() or (launched_world_size() > 1 and not torch.cuda.is_available()):
            self.use_cpu = True
        super().__post_init__()
        self.review(announce=False)  # transformers has now read accelerator_config
        load_weights_on_every_worker()  # the script may load a model next
        if self.bf16 is None and not self.fp16 and self.mixed_precision in ("bf16", "fp16"):  # accelerate's
            setattr(self, self.mixed_precision, True)

    def to_dict(self) -> dict[str, Any]:
        """Return the options for trackers to record, with any Hub token among the loading options hidden."""
        return {
            name: value | {"token": "<TOKEN>"} if isinstance(value, dict) and value.get("token") else value
            for name, value in super().to_dict().items()
        }

    def review(self, announce: bool) -> None:
        """Raise InputError if an unsupported option is set. With `announce`, also warn of ignored ones."""
        ours = next(kind for kind in type(self).__mro__ if kind.__module__.startswith(LIBRARIES))
        review(self, ours, announce)

    @classmethod
    def of(cls, args: TrainingArguments) -> Self:
        """Convert `TrainingArguments`, a config of TRL's, or a subclass of either to this class.

        The result shares its attributes with `args`, so the script's own fields are kept, and its later changes count.
        """
        if isinstance(args, cls):
            return args
        known = {field.name for field in fields(cls) if field.init}
        library = next(kind for kind in type(args).__mro__ if kind.__module__.startswith(LIBRARIES))
        if foreign := sorted(given_options(args, library).keys() - known):
            raise InputError(f"{cls.__name__} has no option {foreign[0]!r}, which this {library.__name__} sets")
        config = cls(**{name: value for name, value in vars(args).items() if name in known})
        vars(args).update(vars(config))
        config.__dict__ = vars(args)
        return config


@dataclass
class GRPOConfig(Config):
    """Holds the options of `GRPOTrainer`."""

    _VALID_DICT_FIELDS: ClassVar = [*Config._VALID_DICT_FIELDS, "generation_kwargs", "chat_template_kwargs"]
    _smallest_group: ClassVar = 2

    learning_rate: float = 1e-6
    remove_unused_columns: bool | None = ignored(False)
    disable_dropout: bool = False
    cast_lm_head_to_fp32: bool = False
    shuffle_dataset: bool | None = True

    num_generations: int = 8
    num_generations_eval: int | None = None
    even_draws: bool = False  # TRL has no such option, and its draws are independent
    generation_batch_size: int | None = None
    steps_per_generation: int | None = None
    max_completion_length: int | None = 512
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int | None = 0
    min_p: float | None = None
    repetition_penalty: float = 1.0
    generation_kwargs: dict[str, Any] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    max_tool_calling_iterations: int | None = None

    reward_weights: list[float] | None = None
    multi_objective_aggregation: str = "sum_then_normalize"
    scale_rewards: str = "group"
    mask_truncated_completions: bool = False
    loss_type: str = "dapo"
    beta: float = 0.0
    use_bias_correction_kl: bool = True
    num_iterations: int = 1
    epsilon: float = 0.2
    epsilon_high: float | None = None
    delta: float | None = None
    importance_sampling_level: str = "token"
    off_policy_mask_threshold: float | None = None
    sapo_temperature_pos: float = 1.0
    sapo_temperature_neg: float = 1.05
    vespo_k_pos: float = 2.0
    vespo_k_neg: float = 3.0
    vespo_lambda_pos: float = 3.0
    vespo_lambda_neg: float = 2.0
    sync_ref_model: bool = False
    ref_model_mixup_alpha: float = 0.6
    ref_model_sync_steps: int = 512
    top_entropy_quantile: float = 1.0
    entropy_coef: float = 0.0
    use_adaptive_entropy: bool = False
    entropy_coef_min: float = 0.0
    entropy_coef_max: float = 1.0
    entropy_coef_delta: float = 0.005
    entropy_target: float = 0.2

    log_completions: bool = False
    log_multimodal: bool = ignored(True)
    num_completions_to_print: int | None = None
    log_unique_prompts: bool = False
    log_completions_hub_repo: str | None = None

    ds3_gather_for_generation: bool = ignored(True)
    cache_implementation: str | None = ignored(None)
    use_transformers_continuous_batching: bool = ignored(False)
    transformers_continuous_batching_config: dict[str, Any] | None = ignored(None)  # noqa: RUF009
    use_transformers_paged: bool = ignored(False)
    use_vllm: bool = ignored(False)
    vllm_mode: str = ignored("colocate")
    vllm_model_impl: str = ignored("vllm")
    vllm_enable_sleep_mode: bool = ignored(False)
    vllm_structured_outputs_regex: str | None = None
    vllm_server_base_url: str | None = ignored(None)
    vllm_server_host: str = ignored("0.0.0.0")
    vllm_server_port: int = ignored(8000)
    vllm_server_timeout: float = ignored(240.0)
    vllm_group_port: int = ignored(51216)
    vllm_gpu_memory_utilization: float = ignored(0.3)
    vllm_max_model_length: int | None = ignored(None)
    vllm_tensor_parallel_size: int = ignored(1)
    vllm_importance_sampling_correction: bool = True
    vllm_importance_sampling_mode: str = "sequence_mask"
    vllm_importance_sampling_clip_max: float | None = 3.0
    vllm_importance_sampling_clip_min: float | None = None
    vllm_importance_sampling_cap: float | None = None

    # From earlier versions of TRL.
    max_prompt_length: int | None = None
    wandb_log_unique_prompts: bool | None = None
    use_liger_loss: bool = ignored(False)
    vllm_device: str | None = ignored(None)
    vllm_dtype: str | None = ignored(None)
    vllm_max_model_len: int | None = ignored(None)
    vllm_enable_prefix_caching: bool | None = ignored(None)
    vllm_guided_decoding_regex: str | None = None

    def __post_init__(self) -> None:
        if self.load_best_model_at_end and not self.metric_for_best_model and not isinstance(self, DistillationConfig):
            raise InputError(
                "load_best_model_at_end would choose by eval_loss, which says nothing of the answers' quality here; "
                "set metric_for_best_model='reward'"
            )
        super().__post_init__()
        if isinstance(self.scale_rewards, bool):
            self.scale_rewards = "group" if self.scale_rewards else "none"
        micro = self.per_device_train_batch_size * self.world_size
        if self.generation_batch_size is None:
            self.generation_batch_size = micro * (self.steps_per_generation or self.gradient_accumulation_steps)
        self.steps_per_generation = self.steps_per_generation or self.generation_batch_size // micro
        if self.generation_batch_size != micro * self.steps_per_generation:
            raise InputError(
                "generation_batch_size must be per_device_train_batch_size x workers x steps_per_generation"
            )
        if self.num_generations < self._smallest_group or self.generation_batch_size % self.num_generations:
            raise InputError(
                f"num_generations ({self.num_generations}) must be at least {self._smallest_group}, and must divide "
                f"the {self.generation_batch_size} answers of a batch"
            )


@dataclass
class RLOOConfig(GRPOConfig):
    """Holds the options of `RLOOTrainer`, which refuses those of GRPO's own loss."""

    num_generations: int = 2
    beta: float = 0.05
    normalize_advantages: bool = False
    reward_clip_range: tuple[float, float] | None = None


@dataclass
class DistillationConfig(GRPOConfig):
    """Holds the options of `DistillationTrainer`, which refuses those of GRPO's own loss."""

    _VALID_DICT_FIELDS: ClassVar = [*GRPOConfig._VALID_DICT_FIELDS, "teacher_model_init_kwargs"]
    _smallest_group: ClassVar = 1

    num_generations: int = 1
    beta: float = 1.0
    teacher_model_name_or_path: str | None = None
    teacher_model_revision: str | None = None
    teacher_model_init_kwargs: dict[str, Any] | str | None = None


@dataclass
class _GivenAnswersConfig(Config):
    dataset_num_proc: int | None = ignored(None)
    max_length: int | None = 1024
    activation_offloading: bool = ignored(False)


@dataclass
class SFTConfig(_GivenAnswersConfig):
    """Holds the options of `SFTTrainer`."""

    _VALID_DICT_FIELDS: ClassVar = [*Config._VALID_DICT_FIELDS, "dataset_kwargs"]

    learning_rate: float = 2e-5
    chat_template_path: str | None = None
    eos_token: str | None = None
    pad_token: str | None = None
    dataset_text_field: str = "text"
    dataset_kwargs: dict[str, Any] | None = None
    shuffle_dataset: bool = False
    truncation_mode: str = "keep_start"
    packing: bool = False
    packing_strategy: str = "bfd"
    eval_packing: bool | None = None
    padding_free: bool = ignored(False)
    completion_only_loss: bool | None = None
    assistant_only_loss: bool = False
    loss_type: str = "nll"

    # From earlier versions of TRL.
    max_seq_length: int | None = None
    dataset_batch_size: int | None = ignored(None)
    use_liger: bool = ignored(False)


@dataclass
class _ReferenceConfig(_GivenAnswersConfig):
    disable_dropout: bool = True
    learning_rate: float = 1e-6
    beta: float = 0.1
    precompute_ref_log_probs: bool = ignored(False)
    precompute_ref_batch_size: int | None = ignored(None)
    sync_ref_model: bool = False
    ref_model_mixup_alpha: float = 0.6
    ref_model_sync_steps: int = 512


@dataclass
class DPOConfig(_ReferenceConfig):
    """Holds the options of `DPOTrainer`."""

    loss_type: list[str] = field(default_factory=lambda: ["sigmoid"])
    loss_weights: list[float] | None = None
    ld_alpha: float | None = None
    f_divergence_type: str = "reverse_kl"
    f_alpha_divergence_coef: float = 0.5
    label_smoothing: float = 0.0
    use_weighting: bool = False
    discopop_tau: float = 0.05
    truncation_mode: str = "keep_start"
    padding_free: bool = ignored(False)
    pad_token: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.loss_type = [self.loss_type] if isinstance(self.loss_type, str) else self.loss_type
        if self.loss_weights is not None and len(self.loss_weights) != len(self.loss_type):
            raise InputError(f"there are {len(self.loss_type)} of loss_type and {len(self.loss_weights)} loss_weights")


@dataclass
class KTOConfig(_ReferenceConfig):
    """Holds the options of `KTOTrainer`."""

    train_sampling_strategy: str = "sequential"
    loss_type: str = "kto"
    desirable_weight: float = 1.0
    undesirable_weight: float = 1.0


@dataclass
class RewardConfig(_GivenAnswersConfig):
    """Holds the options of `RewardTrainer`."""

    learning_rate: float = 1e-4
    disable_dropout: bool = True
    center_rewards_coefficient: float | None = None
    chat_template_path: str | None = None
    eos_token: str | None = None
    pad_token: str | None = None
