"""The keys of [objective]."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from grouptune.core.fields import Code, NonNegative, Pair, Positive, Section, Size

SamplerCorrection = Literal["auto", "none", "token_truncate", "token_mask", "sequence_truncate", "sequence_mask"]


class ObjectiveSettings(Section):
    """How rewards become advantages, and advantages a loss."""

    loss: Code = "dapo"
    """The policy loss: "dapo", "grpo", "dr_grpo", "bnpo", "luspo", "cispo", "sapo" or "vespo", or your own as
    `file.py:function`."""
    advantages: Code | None = None
    """Your own function from rewards to advantages, as `file.py:function`. It replaces `baseline` and the scaling."""
    beta: NonNegative = 0.0
    """The weight of the KL penalty toward the starting policy. At 0 there is no reference pass, and tied groups cost
    no update."""
    kl_times_ratio: bool = True
    """Multiply the KL penalty by the token's ratio, which makes its gradient that of the true KL."""
    baseline: Literal["mean", "leave_one_out"] = "mean"
    """What is subtracted from a reward: the mean of its group, or the mean of the group's other answers."""
    scale_rewards: Literal["group", "batch", "mean", "none"] = "group"
    """What advantages are divided by: the standard deviation of the group's or the batch's rewards, the group's mean
    absolute reward, or nothing."""
    standardise_each_reward: bool = False
    """Standardise each reward within its group before adding them up, and the sum over the batch (GDPO)."""
    mask_truncated: bool = False
    """Give no loss to an answer that the length cap cut off. Its reward still counts in its group."""
    resample_tries: Annotated[int, Field(ge=0, le=1_000_000)] = 0
    """How many times in a step tied groups may be replaced with groups for other random rows (DAPO)."""
    passes: Size = 1
    """How many times each sampled answer is trained on."""
    minibatches: Size = 1
    """How many parts a sampled batch is cut into. Each part is one optimizer step, and counts in `run.steps`."""
    ratio: Literal["token", "sequence"] = "token"
    """Whether each token has its own ratio, or an answer's tokens share their geometric mean (GSPO)."""
    epsilon: NonNegative = 0.2
    """The ratio is clipped below at 1 - `epsilon`, and above at 1 + `epsilon` unless `epsilon_high` is set."""
    epsilon_high: NonNegative | None = None
    """The ratio is clipped above at 1 + `epsilon_high`. For "cispo" it is the bound itself, which is otherwise 5."""
    delta: Positive | None = None
    """An upper bound on the ratio of answers with a negative advantage."""
    off_policy_threshold: float | None = None
    """An answer with a negative advantage gets no loss once its mean log-prob is this far below the sampler's."""
    sampler_correction: SamplerCorrection = "auto"
    """How the loss is weighted by the old probability over the sampler's: by token or by answer, truncated or masked
    outside the bounds. "auto" means "token_truncate" where the two can differ by more than rounding."""
    sampler_weight_min: NonNegative | None = None
    """The lower bound on that weight."""
    sampler_weight_max: Positive = 3.0
    """The upper bound on that weight."""
    sapo_temperatures: Pair = (1.0, 1.05)
    """The temperatures of the "sapo" gate, for positive and for negative advantages."""
    vespo_k: Pair = (2.0, 3.0)
    """The exponent k of the "vespo" weight, for positive and for negative advantages."""
    vespo_lambda: Pair = (3.0, 2.0)
    """The decay rate of the "vespo" weight, for positive and for negative advantages."""
    router_aux_loss_coef: NonNegative | None = None
    """The weight of a mixture of experts' load-balancing loss, under any method. Unset, the model's config decides,
    and 0 turns it off."""
    normalise_advantages: bool = False
    """For RLOO: divide the advantages by their standard deviation over the batch."""
    reward_range: Annotated[tuple[float, float], Field(strict=False)] | None = None
    """For RLOO: the lowest and the highest total reward. Others are clipped to these, before the KL penalty."""

    @property
    def clip_range(self) -> tuple[float, float]:
        """Return the lowest and the highest value of the clipped ratio."""
        if self.loss == "cispo":
            return 0.0, 5.0 if self.epsilon_high is None else self.epsilon_high
        return 1 - self.epsilon, 1 + (self.epsilon if self.epsilon_high is None else self.epsilon_high)

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if (self.sampler_weight_min or 0) >= self.sampler_weight_max:
            raise ValueError("sampler_weight_min must be below sampler_weight_max")
        if self.loss == "vespo" and self.sampler_correction.startswith("sequence"):
            raise ValueError("the loss 'vespo' multiplies its tokens' weights itself; choose a token_* correction")
        if self.reward_range and self.reward_range[0] >= self.reward_range[1]:
            raise ValueError("reward_range must be the lowest reward, and then a higher one")
        is_scaled = self.standardise_each_reward or (self.baseline, self.scale_rewards) != ("mean", "group")
        if self.advantages and is_scaled:
            raise ValueError("advantages replaces baseline, scale_rewards and standardise_each_reward; leave them out")
        return self
