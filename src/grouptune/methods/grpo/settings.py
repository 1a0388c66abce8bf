"""The keys of [objective]."""

from typing import Annotated, Literal

from pydantic import Field

from grouptune.core.fields import (
    NonNegative,
    Pair,
    Positive,
    Section,
    Size,
)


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
