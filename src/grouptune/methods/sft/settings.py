"""The keys of [sft], and the declaration of supervised fine-tuning."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from grouptune.core.fields import Section
from grouptune.methods.spec import SAMPLING_KEYS, SUPERVISED_RATES, MethodSpec, keys_of


class SftSettings(Section):
    """The loss of supervised fine-tuning."""

    loss: Literal["nll", "dft"] = "nll"
    """The cross-entropy, or with "dft" the cross-entropy weighted by each token's own probability."""
    label_smoothing: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The share of each token's target that is spread over the whole vocabulary."""

    @model_validator(mode="after")
    def _check_smoothing(self) -> Self:
        if self.loss == "dft" and self.label_smoothing:
            raise ValueError("label_smoothing is for the loss 'nll'")
        return self


# Rewards score the model's answers to held-out rows, and [sampling] says how it answers them.
EVALUATION_KEYS = SAMPLING_KEYS - {"sampling.group_size", "sampling.temperature"}

METHODS = [
    MethodSpec(
        name="sft",
        implementation="grouptune.methods.sft.method:Sft",
        rows="answers",
        table="sft",
        settings=SftSettings,
        learning_rates=SUPERVISED_RATES,
        keys=keys_of("sft", SftSettings) | EVALUATION_KEYS | {"data.packing", "objective.neftune_noise_alpha"},
        tolerated=["objective", "sampling", "data.cut_prompts"],  # so that `method=sft` warms up for a GRPO recipe
    )
]
