"""The policy losses. A step's loss is the sum over its tokens of each token's weight times its loss.

The weights are computed from the whole step before it is split, so the losses of micro-batches simply add.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from grouptune.methods.grpo.settings import ObjectiveSettings

MAX_LOG_RATIO = 20.0


@dataclass(frozen=True)
class Tokens:
    """The inputs of a policy loss. Each tensor has one value for each trained token of some whole episodes."""

    logprobs: Tensor  # the current ones, which have the gradient
    old_logprobs: Tensor  # the scorer's, before the batch's first update
    sampler_logprobs: Tensor  # under the distribution that the tokens were drawn from
    reference_logprobs: Tensor | None
    advantages: Tensor
    lengths: Sequence[int]  # of the episodes

    @property
    def log_ratio(self) -> Tensor:
        return self.logprobs - self.old_logprobs

    @cached_property
    def _episode(self) -> Tensor:
        return torch.repeat_interleave(torch.tensor(self.lengths)).to(self.logprobs.device)

    def episode_sum(self, values: Tensor) -> Tensor:
        """Return, for each token, the sum of `values` over that token's episode."""
        return torch.zeros_like(values).index_add(0, self._episode, values)[self._episode]

    def episode_mean(self, values: Tensor) -> Tensor:
        """Return, for each token, the mean of `values` over that token's episode."""
        return self.episode_sum(values) / self.episode_sum(torch.ones_like(values))

    def by_sign(self, pair: tuple[float, float]) -> Tensor:
        """Return the pair's first value for tokens with a positive advantage, and its second for the others."""
        return torch.where(self.advantages > 0, *pair)


def importance_ratio(tokens: Tokens, objective: ObjectiveSettings) -> Tensor:
    """Return each token's current probability over its old one, or that ratio's geometric mean over its answer.

    The second is GSPO's (Zheng et al., 2025, arXiv:2507.18071).
    """
    return torch.exp(tokens.log_ratio if objective.ratio == "token" else tokens.episode_mean(tokens.log_ratio))


def sampler_weights(tokens: Tokens, objective: ObjectiveSettings, is_bounded: bool = True) -> Tensor:
    """Return each token's importance weight: its old probability over the sampler's, or that of its whole answer."""
    if objective.sampler_correction in ("none", "auto"):  # a method replaces "auto" where a correction is needed
        return torch.ones_like(tokens.old_logprobs)
    gap = tokens.old_logprobs - tokens.sampler_logprobs
    by_answer = objective.sampler_correction.startswith("sequence")
    raw = (tokens.episode_sum(gap) if by_answer else gap).clamp(max=MAX_LOG_RATIO).exp()
    bounded = raw.clamp(objective.sampler_weight_min, objective.sampler_weight_max) if is_bounded else raw
    return bounded * (bounded == raw) if objective.sampler_correction.endswith("mask") else bounded


def _clipped(tokens: Tokens, objective: ObjectiveSettings) -> Tensor:
    """Return PPO's clipped loss for each token (Schulman et al., 2017, arXiv:1707.06347)."""
    ratio = importance_ratio(tokens, objective)
    capped = ratio if objective.delta is None else ratio.clamp(max=objective.delta)
    return -torch.minimum(capped * tokens.advantages, ratio.clamp(*objective.clip_range) * tokens.advantages)


def _cispo(tokens: Tokens, objective: ObjectiveSettings) -> Tensor:
    """Return the CISPO loss, which clips the ratio but keeps every token's gradient (arXiv:2506.13585)."""
    weight = importance_ratio(tokens, objective).clamp(*objective.clip_range).detach()
    return -weight * tokens.advantages * tokens.logprobs


def _sapo(tokens: Tokens, objective: ObjectiveSettings) -> Tensor:
    """Return the SAPO loss, which has a smooth sigmoid gate in place of PPO's clip (arXiv:2511.20347)."""
    ratio, temperature = importance_ratio(tokens, objective), tokens.by_sign(objective.sapo_temperatures)
    return -4 / temperature * torch.sigmoid(temperature * (ratio - 1)) * tokens.advantages


def _vespo(tokens: Tokens, objective: ObjectiveSettings) -> Tensor:
    """Return the VESPO loss, which weights an answer by w^k exp(lambda (1 - w)) (arXiv:2602.10693).

    w is the product of the answer's ratios and sampler weights. A token whose weight is masked is left out.
    """
    correction, lowest = sampler_weights(tokens, objective), math.log(1e-8)
    is_kept = correction > 0
    log_w = tokens.log_ratio.detach().clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO) + correction.log().clamp(min=lowest)
    log_w = tokens.episode_sum(log_w * is_kept).clamp(lowest, MAX_LOG_RATIO)
    log_weight = tokens.by_sign(objective.vespo_k) * log_w - tokens.by_sign(objective.vespo_lambda) * log_w.expm1()
    return -log_weight.exp() * is_kept * tokens.advantages * tokens.logprobs


class PolicyLoss(NamedTuple):
    """Defines a policy loss by its formula for each token, and by what the sum over tokens is divided by."""

    of_tokens: Callable[[Tokens, ObjectiveSettings], Tensor]
    # An answer's summed loss is divided by this length, and then by the number of answers.
    divisor: Literal["mean length", "own length", "length cap", "one"] = "mean length"

    def token_weights(self, lengths: Tensor, max_tokens: int) -> Tensor:
        """Return the weight that the tokens of each episode have in the step's loss. A length of 0 gets no weight."""
        own, count = lengths.double(), torch.tensor(len(lengths), dtype=torch.float64)
        totals = {"mean length": own.sum(), "own length": own * count, "length cap": max_tokens * count, "one": count}
        return torch.where(lengths > 0, 1 / totals[self.divisor], 0.0)

    def __call__(self, tokens: Tokens, objective: ObjectiveSettings) -> Tensor:
        """Return each token's loss, after the correction for the sampler and the mask for off-policy answers."""
        losses = self.of_tokens(tokens, objective)
        if self.of_tokens is not _vespo:  # which has the weights in its own formula
            losses = losses * sampler_weights(tokens, objective)
        if objective.off_policy_threshold is None:
            return losses
        # Drop bad answers that the policy has already left behind (DeepSeek-V3.2, arXiv:2512.02556).
        drift = tokens.episode_mean(tokens.sampler_logprobs - tokens.logprobs.detach())
        return losses.masked_fill((drift > objective.off_policy_threshold) & (tokens.advantages < 0), 0.0)


LOSSES = {
    "grpo": PolicyLoss(_clipped, "own length"),  # Shao et al., 2024, arXiv:2402.03300
    "dapo": PolicyLoss(_clipped),  # Yu et al., 2025, arXiv:2503.14476
    "bnpo": PolicyLoss(_clipped),  # TRL's name for the same within one update
    "dr_grpo": PolicyLoss(_clipped, "length cap"),  # Liu et al., 2025, arXiv:2503.20783
    "luspo": PolicyLoss(_clipped, "one"),  # arXiv:2602.05261
    "cispo": PolicyLoss(_cispo),
    "sapo": PolicyLoss(_sapo, "own length"),
    "vespo": PolicyLoss(_vespo),
}


def kl_penalty(logprobs: Tensor, old_logprobs: Tensor, reference_logprobs: Tensor, times_ratio: bool = True) -> Tensor:
    """Return each token's KL penalty: Schulman's k3 estimate exp(d) - d - 1, with d = reference - policy.

    With `times_ratio` it is multiplied by the token's ratio. The exponential term is then exp(reference - old), which
    has no gradient. Capping it keeps the loss finite and leaves the gradient, -ratio x d, exact.
    """
    gap = reference_logprobs - logprobs
    if not times_ratio:
        capped = gap + (gap.clamp(max=MAX_LOG_RATIO) - gap).detach()  # still pulls toward the reference
        return torch.expm1(capped) - capped
    log_ratio = logprobs - old_logprobs
    constant = torch.expm1((reference_logprobs - old_logprobs).clamp(max=MAX_LOG_RATIO))
    return constant - torch.expm1(log_ratio) - torch.exp(log_ratio) * gap
