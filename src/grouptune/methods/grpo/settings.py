"""The keys of [objective], and the declaration of GRPO."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from grouptune.core.errors import suggestion
from grouptune.core.fields import Code, Count, NonNegative, Pair, Positive, Section, Size
from grouptune.methods.spec import MethodSpec, keys_of

LOSS_NAMES = ("dapo", "grpo", "dr_grpo", "bnpo", "luspo", "cispo", "sapo", "vespo")  # losses.py defines them
Share = Annotated[float, Field(ge=0, le=1)]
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
    top_entropy_quantile: Share = 1.0
    """Give a policy loss to only this share of an update's tokens: those with the highest entropy."""
    entropy_coef: float = 0.0
    """The weight of a bonus for the policy's mean entropy."""
    adaptive_entropy: bool = False
    """Give the bonus only while the entropy is below `entropy_target`, and move its weight to hold it there."""
    entropy_target: float = 0.2
    """The entropy that the adaptive bonus aims at, in nats for each token."""
    entropy_coef_delta: float = 0.005
    """How far the adaptive weight moves in a step."""
    entropy_coef_min: float = 0.0
    """The lowest adaptive weight."""
    entropy_coef_max: float = 1.0
    """The highest adaptive weight."""
    eval_loss: bool = False
    """Also log GRPO's loss and KL on the held-out groups, as TRL does. They say nothing of quality."""
    reference_sync_every: Count | None = None
    """For GRPO, RLOO, DPO and KTO: move the reference toward the policy after every so many steps."""
    reference_sync_share: Share = 0.6
    """The share of the way that the reference then moves."""
    neftune_noise_alpha: NonNegative = 0.0
    """For SFT and the preference methods: the scale of the noise that NEFTune adds to embeddings in training."""
    router_aux_loss_coef: NonNegative | None = None
    """The weight of a mixture of experts' load-balancing loss, under any method. Unset, the model's config decides,
    and 0 turns it off."""
    normalise_advantages: bool = False
    """For RLOO: divide the advantages by their standard deviation over the batch."""
    reward_range: Annotated[tuple[float, float], Field(strict=False)] | None = None
    """For RLOO: the lowest and the highest total reward. Others are clipped to these, before the KL penalty."""

    @property
    def clip_range(self) -> tuple[float, float]:
        """The lowest and the highest value of the clipped ratio."""
        if self.loss == "cispo":
            return 0.0, 5.0 if self.epsilon_high is None else self.epsilon_high
        return 1 - self.epsilon, 1 + (self.epsilon if self.epsilon_high is None else self.epsilon_high)

    @property
    def has_entropy_bonus(self) -> bool:
        """Whether the loss has a term for the policy's entropy."""
        return bool(self.entropy_coef) or self.adaptive_entropy

    @field_validator("loss")
    @classmethod
    def _check_loss(cls, loss: Any) -> Any:
        if isinstance(loss, str) and loss not in LOSS_NAMES and ".py:" not in loss:
            raise ValueError(f"there is no loss {loss!r:.80}. {suggestion(loss, LOSS_NAMES)} Or give file.py:function")
        return loss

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


RLOO_ONLY = {"objective.reward_range", "objective.normalise_advantages"}
NOT_GRPOS = RLOO_ONLY | {"objective.neftune_noise_alpha", "objective.router_aux_loss_coef"}  # all methods read the last

METHODS = [
    MethodSpec(
        name="grpo",
        implementation="grouptune.methods.grpo.method:Grpo",
        rows="prompts",
        table="objective",
        settings=ObjectiveSettings,
        keys=keys_of("objective", ObjectiveSettings) - NOT_GRPOS,
        needs_rewards=True,
    )
]
