"""`GRPOConfig` and `SFTConfig`, with TRL's names and defaults.

They are `TrainingArguments`, which transformers' callbacks expect.
"""

import inspect
import os
from dataclasses import dataclass, fields
from typing import Any, ClassVar, Self

import numpy as np
import torch
from transformers import TrainingArguments

from grouptune.core.errors import InputError, suggestion
from grouptune.engine.parallel.launchers import launched_on_cpu, launched_world_size, load_weights_on_every_worker
from grouptune.trl.options import given_options, review
from grouptune.trl.sharding import review_launcher

LIBRARIES = ("grouptune.", "trl.", "transformers.")
RENAMED = {
    "evaluation_strategy": "eval_strategy",
    "no_cuda": "use_cpu",
    "max_seq_length": "max_length",
    "wandb_log_unique_prompts": "log_unique_prompts",
}


@dataclass
class Config(TrainingArguments):
    _VALID_DICT_FIELDS: ClassVar = [*TrainingArguments._VALID_DICT_FIELDS, "model_init_kwargs"]

    logging_steps: float = 10
    bf16: bool | None = None  # None: where the hardware is fast at it
    model_init_kwargs: dict[str, Any] | str | None = None
    trust_remote_code: bool = False
    router_aux_loss_coef: float | None = None
    pad_to_multiple_of: str | None = "auto"  # or a number. With int in the type, argument parsers fail on the default

    # From earlier versions of transformers.
    evaluation_strategy: str | None = None
    warmup_ratio: float | None = None
    no_cuda: bool | None = None
    logging_dir: str | None = None
    overwrite_output_dir: bool = False
    save_safetensors: bool = True
    group_by_length: bool = False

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
        self.use_cpu: bool = (
            self.use_cpu or launched_on_cpu() or (launched_world_size() > 1 and not torch.cuda.is_available())
        )
        super().__post_init__()
        self.review(announce=False)  # transformers has now read accelerator_config
        load_weights_on_every_worker()  # the script may load a model next
        if self.bf16 is None and not self.fp16 and self.mixed_precision in ("bf16", "fp16"):  # accelerate's
            setattr(self, self.mixed_precision, True)

    def to_dict(self) -> dict[str, Any]:
        """What trackers record. transformers hides `hub_token`, and not a token among the options for loading."""
        return {
            name: value | {"token": "<TOKEN>"} if isinstance(value, dict) and value.get("token") else value
            for name, value in super().to_dict().items()
        }

    def review(self, announce: bool) -> None:
        ours = next(kind for kind in type(self).__mro__ if kind.__module__.startswith(LIBRARIES))
        review(given_options(self, ours), announce)

    @classmethod
    def of(cls, args: TrainingArguments) -> Self:
        """`args` as this class. It may be plain `TrainingArguments`, a config of TRL's, or a subclass of either.

        The two share their attributes, so the script's own fields are kept, and its later changes count.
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
    _VALID_DICT_FIELDS: ClassVar = [*Config._VALID_DICT_FIELDS, "generation_kwargs", "chat_template_kwargs"]
    _smallest_group: ClassVar = 2

    learning_rate: float = 1e-6
    remove_unused_columns: bool | None = False
    disable_dropout: bool = False
    cast_lm_head_to_fp32: bool = False
    shuffle_dataset: bool | None = True

    num_generations: int = 8
    num_generations_eval: int | None = None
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
    log_multimodal: bool = True
    num_completions_to_print: int | None = None
    log_unique_prompts: bool = False
    log_completions_hub_repo: str | None = None

    ds3_gather_for_generation: bool = True
    cache_implementation: str | None = None
    use_transformers_continuous_batching: bool = False
    transformers_continuous_batching_config: dict[str, Any] | None = None
    use_transformers_paged: bool = False
    use_vllm: bool = False
    vllm_mode: str = "colocate"
    vllm_model_impl: str = "vllm"
    vllm_enable_sleep_mode: bool = False
    vllm_structured_outputs_regex: str | None = None
    vllm_server_base_url: str | None = None
    vllm_server_host: str = "0.0.0.0"
    vllm_server_port: int = 8000
    vllm_server_timeout: float = 240.0
    vllm_group_port: int = 51216
    vllm_gpu_memory_utilization: float = 0.3
    vllm_max_model_length: int | None = None
    vllm_tensor_parallel_size: int = 1
    vllm_importance_sampling_correction: bool = True
    vllm_importance_sampling_mode: str = "sequence_mask"
    vllm_importance_sampling_clip_max: float | None = 3.0
    vllm_importance_sampling_clip_min: float | None = None
    vllm_importance_sampling_cap: float | None = None

    # From earlier versions of TRL.
    max_prompt_length: int | None = None
    wandb_log_unique_prompts: bool | None = None
    use_liger_loss: bool = False
    vllm_device: str | None = None
    vllm_dtype: str | None = None
    vllm_max_model_len: int | None = None
    vllm_enable_prefix_caching: bool | None = None
    vllm_guided_decoding_regex: str | None = None

    def __post_init__(self) -> None:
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
class SFTConfig(Config):
    _VALID_DICT_FIELDS: ClassVar = [*Config._VALID_DICT_FIELDS, "dataset_kwargs"]

    learning_rate: float = 2e-5
    chat_template_path: str | None = None
    eos_token: str | None = None
    pad_token: str | None = None
    dataset_text_field: str = "text"
    dataset_kwargs: dict[str, Any] | None = None
    dataset_num_proc: int | None = None
    shuffle_dataset: bool = False
    max_length: int | None = 1024
    truncation_mode: str = "keep_start"
    packing: bool = False
    packing_strategy: str = "bfd"
    eval_packing: bool | None = None
    padding_free: bool = False
    completion_only_loss: bool | None = None
    assistant_only_loss: bool = False
    loss_type: str = "nll"
    activation_offloading: bool = False

    # From earlier versions of TRL.
    max_seq_length: int | None = None
    dataset_batch_size: int | None = None
    use_liger: bool = False
