"""`DPOConfig`, `KTOConfig` and `RewardConfig`, with TRL's names and defaults."""

from dataclasses import dataclass, field

from grouptune.core.errors import InputError
from grouptune.trl.configs import Config


@dataclass
class _JudgedConfig(Config):
    disable_dropout: bool = True
    dataset_num_proc: int | None = None
    max_length: int | None = 1024
    activation_offloading: bool = False


@dataclass
class _ReferenceConfig(_JudgedConfig):
    learning_rate: float = 1e-6
    beta: float = 0.1
    precompute_ref_log_probs: bool = False
    precompute_ref_batch_size: int | None = None
    sync_ref_model: bool = False
    ref_model_mixup_alpha: float = 0.6
    ref_model_sync_steps: int = 512


@dataclass
class DPOConfig(_ReferenceConfig):
    loss_type: list[str] = field(default_factory=lambda: ["sigmoid"])
    loss_weights: list[float] | None = None
    ld_alpha: float | None = None
    f_divergence_type: str = "reverse_kl"
    f_alpha_divergence_coef: float = 0.5
    label_smoothing: float = 0.0
    use_weighting: bool = False
    discopop_tau: float = 0.05
    truncation_mode: str = "keep_start"
    padding_free: bool = False
    pad_token: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.loss_type = [self.loss_type] if isinstance(self.loss_type, str) else self.loss_type
        if self.loss_weights is not None and len(self.loss_weights) != len(self.loss_type):
            raise InputError(f"there are {len(self.loss_type)} of loss_type and {len(self.loss_weights)} loss_weights")


@dataclass
class KTOConfig(_ReferenceConfig):
    train_sampling_strategy: str = "sequential"
    loss_type: str = "kto"
    desirable_weight: float = 1.0
    undesirable_weight: float = 1.0


@dataclass
class RewardConfig(_JudgedConfig):
    learning_rate: float = 1e-4
    center_rewards_coefficient: float | None = None
    chat_template_path: str | None = None
    eos_token: str | None = None
    pad_token: str | None = None
