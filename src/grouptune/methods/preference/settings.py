"""The keys of [preference]."""

from typing import Annotated, Literal

from pydantic import Field

from grouptune.core.fields import (
    Fraction,
    NonNegative,
    Positive,
    SecondModel,
    Section,
    Text,
    Weight,
)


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
