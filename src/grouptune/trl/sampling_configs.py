"""`RLOOConfig` and `DistillationConfig`, with TRL's names and defaults.

They sample as `GRPOConfig` does. Its options for GRPO's own loss are refused when the trainer is made.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

from grouptune.trl.configs import GRPOConfig


@dataclass
class RLOOConfig(GRPOConfig):
    num_generations: int = 2
    beta: float = 0.05
    normalize_advantages: bool = False
    reward_clip_range: tuple[float, float] | None = None


@dataclass
class DistillationConfig(GRPOConfig):
    _VALID_DICT_FIELDS: ClassVar = [*GRPOConfig._VALID_DICT_FIELDS, "teacher_model_init_kwargs"]
    _smallest_group: ClassVar = 1

    num_generations: int = 1
    beta: float = 1.0
    teacher_model_name_or_path: str | None = None
    teacher_model_revision: str | None = None
    teacher_model_init_kwargs: dict[str, Any] | str | None = None
