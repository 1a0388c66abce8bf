"""The keys of [optimizer]."""

from typing import Any, Literal

from grouptune.core.fields import (
    Fraction,
    NonNegative,
    Positive,
    Rate,
    Schedule,
    Section,
)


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
