"""What trainers call each metric. Every spelling that the doctor knows is here."""

import re
from collections.abc import Collection
from enum import Enum
from typing import Literal

Kind = Literal["rl", "preference", "supervised", "distillation", "unknown"]


class Metric(Enum):
    """A metric that the doctor reads. Its value lists the names that trainers log it under, the current one first."""

    LOSS = ("loss",)  # not train_loss, which is the mean of a whole run
    GRADIENT_NORM = ("grad_norm",)
    LEARNING_RATE = ("learning_rate", "lr")
    REWARD = ("reward", "objective/scores")
    HELD_OUT_REWARD = ("eval_reward",)
    # Within groups before TRL 0.27 and over the batch since. Either way, 0 means that every group tied.
    REWARD_SPREAD = ("reward_std",)
    TIES = ("frac_reward_zero_std",)
    KL = ("kl", "k3_kl")  # for each token
    SEQUENCE_KL = ("objective/kl",)  # PPO and the first RLOO sum over the answer
    ENTROPY = ("entropy", "policy/entropy_avg")
    NEGATIVE_ENTROPY = ("entropy_loss",)
    LENGTH = ("completions/mean_length", "completion_length", "mean_completion_length")
    LONGEST = ("completions/max_length", "max_completion_length")
    TRUNCATED = ("completions/clipped_ratio", "clipped_completions_ratio")  # not clip_ratio, which is the policy's
    PREFERENCE_MARGIN = ("rewards/margins", "margin")
    PREFERENCE_ACCURACY = ("rewards/accuracies",)
    TEACHER_AGREEMENT = ("teacher_agreement",)
    SAMPLER_GAP = ("sampling/sampling_logp_difference/mean",)
    WEIGHT_CHANGE = ("weight_change",)
    COMMONEST_ANSWER = ("frac_commonest_answer",)
    UNSCORED = ("frac_unscored",)


REWARD_FAILURES = {"errors": "raised on", "timeouts": "timed out on", "no_gold": "had no gold value for"}
_PREFERENCE_SIGNS = {*Metric.PREFERENCE_MARGIN.value, "rewards/chosen", "rewards/rejected", "eval_rewards/chosen"}
_REWARD_FUNCTION = re.compile(r"rewards/(.+)/mean|rewards/([^/]+)", re.DOTALL)


def kind_of(names: Collection[str]) -> Kind:
    if not _PREFERENCE_SIGNS.isdisjoint(names):  # first, since online DPO logs scores too
        return "preference"
    if any(name.endswith("teacher_agreement") for name in names):  # its rewards only measure
        return "distillation"
    # Only a loss on given answers has a standard error. Held-out rewards beside it measure SFT, and do not train it.
    held_out = () if "eval_loss_stderr" in names else Metric.HELD_OUT_REWARD.value
    if any(name in names for name in (*Metric.REWARD.value, *held_out, *Metric.LENGTH.value)):
        return "rl"
    return "supervised" if "loss" in names or held_out_losses(names) else "unknown"


def reward_functions(names: Collection[str]) -> dict[str, str]:
    """Each reward function's name -> the metric that holds its mean."""
    if kind_of(names) != "rl":  # DPO's rewards/chosen is not a function
        return {}
    return {match[1] or match[2]: name for name in names if (match := _REWARD_FUNCTION.fullmatch(name))}


def held_out_losses(names: Collection[str]) -> list[str]:
    """The name of each evaluation set's loss. A set logs a runtime too, unlike a term such as eval_nll_loss."""
    return [
        name
        for name in names
        if name == "eval_loss"
        or (name.startswith("eval_") and name.endswith("_loss") and f"{name.removesuffix('loss')}runtime" in names)
    ]
