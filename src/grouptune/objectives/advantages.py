"""Rewards -> advantages. NaN marks an answer without a score. All statistics are float64."""

import torch
from torch import Tensor

STD_FLOOR = 1e-4  # as in TRL


def weighted_total(rewards: Tensor, weights: Tensor) -> Tensor:
    """[answers, functions] -> [answers]. An answer is unscored only if no function scored it."""
    total = (rewards.double() * weights.double()).nansum(-1)
    return total.masked_fill(rewards.isnan().all(-1), torch.nan)


def tied(rewards: Tensor) -> Tensor:
    """[groups, answers] -> [groups]: whether all scored answers have the same reward."""
    unscored = rewards.isnan()
    return rewards.masked_fill(unscored, -torch.inf).amax(-1) <= rewards.masked_fill(unscored, torch.inf).amin(-1)


def group_advantages(rewards: Tensor) -> Tensor:
    """Standardise each row of [groups, answers] (Shao et al., 2024, arXiv:2402.03300)."""
    rewards = rewards.double()
    centred = rewards - rewards.nanmean(-1, keepdim=True)
    scored = (~rewards.isnan()).sum(-1, keepdim=True)
    std = (centred.square().nansum(-1, keepdim=True) / (scored - 1)).sqrt()
    # The mean of equal numbers can round away from them, so ties are zeroed outright.
    return (centred / (std + STD_FLOOR)).masked_fill(rewards.isnan() | tied(rewards)[:, None], 0.0)
