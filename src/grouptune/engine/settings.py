"""The keys of [optimizer]."""

from typing import Annotated, Any, Self

from pydantic import AfterValidator

from grouptune.core.fields import Fraction, NonNegative, Positive, Rate, Schedule, Section, Text


class OptimizerSettings(Section):
    """Which optimizer moves the weights, at what rate and on what schedule."""

    name: Annotated[Text, AfterValidator(str.lower)] = "adamw"
    """A class of `torch.optim`, such as `"sgd"` or `"muon"`, or `"adamw_8bit"`. Muon leaves the embeddings, the head
    and all vectors to AdamW, and is scaled so that AdamW's rate suits it."""
    kwargs: dict[str, Any] = {}
    """More arguments for the optimizer's class, such as `{ momentum = 0.9 }`."""
    learning_rate: Rate = 1e-5
    """The peak learning rate. In a recipe the default [depends](recipes.md#default-learning-rates) on the method, and
    is higher with an adapter."""
    tower_learning_rate: Rate | None = None
    """The peak rate of a trained vision tower, if it is not `learning_rate`."""
    connector_learning_rate: Rate | None = None
    """The peak rate of the layers between the vision tower and the language model. Setting it trains them, even under
    a frozen tower."""
    schedule: Schedule = "constant"
    """How the rate changes after the warm-up. The names are those of transformers."""
    schedule_kwargs: dict[str, Any] = {}
    """More arguments for the schedule, such as `{ min_lr = 1e-6 }`."""
    warmup_steps: NonNegative = 0
    """The number of steps in which the rate rises from 0. A value below 1 is a share of all steps."""
    weight_decay: NonNegative = 0.0
    """The weight decay of matrices. Norms and biases have none."""
    adam_beta1: Fraction = 0.9
    """The decay of the first moment, in Adam and its relatives."""
    adam_beta2: Fraction = 0.999
    """The decay of the second moment, in Adam and its relatives."""
    adam_epsilon: Positive = 1e-8
    """The term that keeps the divisor above 0, in Adam and its relatives."""
    max_grad_norm: NonNegative = 1.0
    """Gradients with a larger norm are scaled down to it. 0 turns clipping off."""

    def or_rate(self, default: float) -> Self:
        """Return these settings with another default learning rate, which counts only if the user gave none."""
        if "learning_rate" in self.model_fields_set:
            return self
        return self.model_construct(set(self.model_fields_set), **dict(self) | {"learning_rate": default})
