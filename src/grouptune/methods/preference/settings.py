"""The keys of [preference], and the declarations of DPO, KTO and reward modelling."""

from functools import partial
from typing import Annotated, Literal

from pydantic import Field

from grouptune.core.fields import Fraction, NonNegative, Positive, SecondModel, Section, Text, Weight
from grouptune.methods.spec import REFERENCE_SYNC_KEYS, SUPERVISED_RATES, MethodSpec, keys_of


class PreferenceSettings(Section):
    """The losses of DPO, KTO and reward models."""

    loss: Text | Annotated[dict[Text, Weight], Field(min_length=1)] | None = None
    """The name of the loss. DPO takes "sigmoid" unless told otherwise, and also a weighted sum such as
    `{ sigmoid = 1.0, sft = 0.2 }`. KTO takes "kto" or "apo_zero_unpaired"."""
    beta: Positive = 0.1
    """For DPO and KTO: an answer's reward is beta x log(policy / reference). A higher value keeps the model nearer
    its reference."""
    reference: SecondModel = None
    """For DPO and KTO: a reference model with the same tokenizer, in place of the starting model. Each worker holds
    it whole."""
    label_smoothing: Fraction = 0.0
    """For DPO: the share of labels that are taken to be wrong, in the losses that allow for that."""
    f_divergence: Literal["reverse_kl", "forward_kl", "js_divergence", "alpha_divergence"] = "reverse_kl"
    """For DPO: the divergence that keeps the policy near its reference."""
    f_alpha: float = 0.5
    """For DPO: the alpha of "alpha_divergence"."""
    ld_alpha: NonNegative | None = None
    """For DPO: the weight of the tokens by which one answer of a pair is longer than the other (LD-DPO)."""
    weighting: bool = False
    """For DPO: weight each pair by how likely the policy is to write it (WPO)."""
    discopop_tau: Positive = 0.05
    """For DPO: the width of the margin over which the loss "discopop" changes form."""
    desirable_weight: NonNegative = 1.0
    """For KTO: the weight of good answers. Raise the rarer label's weight until weight x count is about equal."""
    undesirable_weight: NonNegative = 1.0
    """For KTO: the weight of bad answers."""
    center_rewards: NonNegative = 0.0
    """For reward models: the weight of a penalty on the squared sum of a pair's scores."""

    @property
    def dpo_losses(self) -> dict[str, float]:
        """The weight of each DPO loss that `loss` names."""
        return self.loss if isinstance(self.loss, dict) else {self.loss or "sigmoid": 1.0}


NOISE = {"objective.neftune_noise_alpha"}
KTO_ONLY = {"preference.desirable_weight", "preference.undesirable_weight"}
REWARD_ONLY = {"preference.center_rewards"}
declare = partial(MethodSpec, table="preference", settings=PreferenceSettings)

METHODS = [
    declare(
        name="dpo",
        implementation="grouptune.methods.preference.dpo:Dpo",
        rows="rankings",
        keys=(keys_of("preference", PreferenceSettings) - KTO_ONLY - REWARD_ONLY) | REFERENCE_SYNC_KEYS | NOISE,
        second_model="preference.reference",
        learning_rates=(1e-5, 2e-4),
    ),
    declare(
        name="kto",
        implementation="grouptune.methods.preference.kto:Kto",
        rows="labels",
        keys={"preference.loss", "preference.beta", "preference.reference"} | KTO_ONLY | REFERENCE_SYNC_KEYS | NOISE,
        second_model="preference.reference",
        learning_rates=(1e-5, 2e-4),
    ),
    declare(
        name="reward",
        implementation="grouptune.methods.preference.reward:RewardModelling",
        rows="rankings",
        keys=REWARD_ONLY | NOISE,
        head="score",
        learning_rates=SUPERVISED_RATES,
    ),
]
