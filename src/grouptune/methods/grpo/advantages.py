"""Turn rewards into advantages. NaN marks an answer without a score. All statistics are float64."""

from typing import Literal

import torch
from torch import Tensor

STD_FLOOR = 1e-4  # as in TRL


def weighted_total(rewards: Tensor, weights: Tensor) -> Tensor:
    """Add up weighted rewards along the last axis. The sum is NaN only if no reward scored the answer."""
    total = (rewards.double() * weights.double()).nansum(-1)
    return total.masked_fill(rewards.isnan().all(-1), torch.nan)


def standardised_total(rewards: Tensor, weights: Tensor) -> Tensor:
    """Standardise each reward within its group, and return the weighted sum for each answer.

    No reward can then drown another by its scale (GDPO: Liu et al., 2026, arXiv:2601.05242).
    """
    by_function = torch.stack([group_advantages(values) for values in rewards.unbind(-1)], dim=-1)
    return weighted_total(by_function.masked_fill(rewards.isnan(), torch.nan), weights)


def tied(rewards: Tensor) -> Tensor:
    """Return, for each group, whether all its scored answers have the same reward."""
    unscored = rewards.isnan()
    highest = rewards.masked_fill(unscored, -torch.inf).amax(-1)
    return highest <= rewards.masked_fill(unscored, torch.inf).amin(-1)


def spread(rewards: Tensor) -> Tensor:
    """Return the sample standard deviation of the scored answers along the last axis, which stays with size 1."""
    centred = rewards - rewards.nanmean(-1, keepdim=True)
    return (centred.square().nansum(-1, keepdim=True) / (_count_scored(rewards) - 1)).sqrt()


def group_advantages(
    rewards: Tensor,
    scale: Literal["group", "batch", "mean", "none"] = "group",
    baseline: Literal["mean", "leave_one_out"] = "mean",
) -> Tensor:
    """Subtract its group's baseline from each reward in [groups, answers], and scale it (arXiv:2402.03300)."""
    rewards = rewards.double()
    advantages = rewards - rewards.nanmean(-1, keepdim=True)
    if baseline == "leave_one_out":  # the mean of the others (RLOO: Ahmadian et al., 2024, arXiv:2402.14740)
        advantages = advantages * _count_scored(rewards) / (_count_scored(rewards) - 1)
    if scale == "mean":
        # For a reward of 0 or 1 this follows log p(right), and so presses hardest where right answers are rare.
        advantages = advantages / (rewards.abs().nanmean(-1, keepdim=True) + STD_FLOOR)
    elif scale != "none":
        advantages = advantages / (spread(rewards if scale == "group" else rewards.flatten()) + STD_FLOOR)
    # The mean of equal numbers can round away from them, so ties are zeroed outright.
    return advantages.masked_fill(rewards.isnan() | tied(rewards)[:, None], 0.0)


def _count_scored(rewards: Tensor) -> Tensor:
    return (~rewards.isnan()).sum(-1, keepdim=True)
