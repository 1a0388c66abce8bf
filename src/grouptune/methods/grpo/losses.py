"""Policy losses. A step's loss is the sum over its tokens of weight x token loss.

The weights are computed from the whole step before it is split, so the losses of micro-batches simply add.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

MAX_LOG_RATIO = 20.0


@dataclass(frozen=True)
class Objective:
    loss: str = "dapo"
    beta: float = 0.0
    kl_times_ratio: bool = True
    ratio: str = "token"
    epsilon: float = 0.2
    epsilon_high: float | None = None
    delta: float | None = None
    off_policy_threshold: float | None = None
    # Each pair is for positive advantages, then for negative ones.
    sapo_temperatures: tuple[float, float] = (1.0, 1.05)
    vespo_k: tuple[float, float] = (2.0, 3.0)
    vespo_lambda: tuple[float, float] = (3.0, 2.0)

    @property
    def bounds(self) -> tuple[float, float]:
        """The importance ratio's clip range. CISPO's `epsilon_high` is the bound itself, not its distance from 1."""
        if self.loss == "cispo":
            return 0.0, 5.0 if self.epsilon_high is None else self.epsilon_high
        return 1 - self.epsilon, 1 + (self.epsilon if self.epsilon_high is None else self.epsilon_high)


@dataclass(frozen=True)
class Tokens:
    """Per-token inputs of the loss, for the loss tokens of some whole episodes. Each field is [tokens]."""

    logprobs: Tensor
    old_logprobs: Tensor  # under the policy that sampled them
    advantages: Tensor
    episode: Tensor  # counts from 0

    @property
    def log_ratio(self) -> Tensor:
        return self.logprobs - self.old_logprobs

    def episode_sum(self, values: Tensor) -> Tensor:
        """For each token, the sum of `values` over its episode: [tokens] -> [tokens]."""
        return torch.zeros_like(values).index_add(0, self.episode, values)[self.episode]

    def episode_mean(self, values: Tensor) -> Tensor:
        return self.episode_sum(values) / self.episode_sum(torch.ones_like(values))

    def by_sign(self, pair: tuple[float, float]) -> Tensor:
        return torch.where(self.advantages > 0, *pair)


def _clipped(tokens: Tokens, ratio: Tensor, objective: Objective) -> Tensor:
    """PPO's clipped loss (Schulman et al., 2017, arXiv:1707.06347). `delta` also caps a bad answer's ratio."""
    capped = ratio if objective.delta is None else ratio.clamp(max=objective.delta)
    return -torch.minimum(capped * tokens.advantages, ratio.clamp(*objective.bounds) * tokens.advantages)


def _cispo(tokens: Tokens, ratio: Tensor, objective: Objective) -> Tensor:
    """CISPO: clips the importance weight and keeps every token's gradient (MiniMax, 2025, arXiv:2506.13585)."""
    return -ratio.clamp(*objective.bounds).detach() * tokens.advantages * tokens.logprobs


def _sapo(tokens: Tokens, ratio: Tensor, objective: Objective) -> Tensor:
    """SAPO: a smooth sigmoid gate in place of the clip (Gao et al., 2025, arXiv:2511.20347)."""
    temperature = tokens.by_sign(objective.sapo_temperatures)
    return -4 / temperature * torch.sigmoid(temperature * (ratio - 1)) * tokens.advantages


def _vespo(tokens: Tokens, ratio: Tensor, objective: Objective) -> Tensor:
    """VESPO: weighs an answer by w^k exp(lambda (1 - w)), where w is its sequence ratio (arXiv:2602.10693)."""
    log_w = tokens.episode_sum(tokens.log_ratio.detach().clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO))
    log_w = log_w.clamp(math.log(1e-8), MAX_LOG_RATIO)
    weight = torch.exp(
        tokens.by_sign(objective.vespo_k) * log_w - tokens.by_sign(objective.vespo_lambda) * log_w.expm1()
    )
    return -weight * tokens.advantages * tokens.logprobs


# Each takes the episodes' lengths and the cap on them, and gives what divides each episode's summed loss.
def _per_answer(lengths: Tensor, max_tokens: int) -> Tensor:
    return lengths * len(lengths)


def _per_token(lengths: Tensor, max_tokens: int) -> Tensor:
    return lengths.sum().expand_as(lengths)


def _per_cap(lengths: Tensor, max_tokens: int) -> Tensor:
    return torch.full_like(lengths, len(lengths) * max_tokens)


def _summed(lengths: Tensor, max_tokens: int) -> Tensor:
    return torch.full_like(lengths, len(lengths))


LOSSES: dict[str, tuple[Callable[[Tokens, Tensor, Objective], Tensor], Callable[[Tensor, int], Tensor]]] = {
    "grpo": (_clipped, _per_answer),  # Shao et al., 2024, arXiv:2402.03300
    "dapo": (_clipped, _per_token),  # Yu et al., 2025, arXiv:2503.14476
    "bnpo": (_clipped, _per_token),  # TRL's name for the same within one update
    "dr_grpo": (_clipped, _per_cap),  # Liu et al., 2025, arXiv:2503.20783
    "luspo": (_clipped, _summed),  # arXiv:2602.05261
    "cispo": (_cispo, _per_token),
    "sapo": (_sapo, _per_answer),
    "vespo": (_vespo, _per_token),
}


def token_weights(loss: str, lengths: Tensor, max_tokens: int) -> Tensor:
    """[episodes]: the weight of each token of each episode. A length of 0 masks an episode."""
    return torch.where(lengths > 0, 1 / LOSSES[loss][1](lengths.double(), max_tokens), 0.0)


def importance_ratio(tokens: Tokens, objective: Objective) -> Tensor:
    """[tokens]: each token's ratio, or its answer's geometric mean (GSPO: Zheng et al., 2025, arXiv:2507.18071)."""
    return torch.exp(tokens.log_ratio if objective.ratio == "token" else tokens.episode_mean(tokens.log_ratio))


def policy_loss(tokens: Tokens, objective: Objective) -> Tensor:
    losses = LOSSES[objective.loss][0](tokens, importance_ratio(tokens, objective), objective)
    if objective.off_policy_threshold is None:
        return losses
    # Drop bad answers that the policy has already left behind (DeepSeek-V3.2, arXiv:2512.02556).
    drifted = tokens.episode_mean(-tokens.log_ratio.detach()) > objective.off_policy_threshold
    return losses.masked_fill(drifted & (tokens.advantages < 0), 0.0)


def kl_penalty(logprobs: Tensor, old_logprobs: Tensor, reference_logprobs: Tensor, times_ratio: bool = True) -> Tensor:
    """Schulman's k3 estimate, exp(d) - d - 1 with d = reference - policy, times the token's ratio.

    Multiplied out, the exponential term is exp(reference - old), which has no gradient. Capping it
    keeps the loss finite and leaves the gradient, -ratio x d, exact.
    """
    gap = reference_logprobs - logprobs
    if not times_ratio:
        capped = gap + (gap.clamp(max=MAX_LOG_RATIO) - gap).detach()  # still pulls toward the reference
        return torch.expm1(capped) - capped
    log_ratio = logprobs - old_logprobs
    constant = torch.expm1((reference_logprobs - old_logprobs).clamp(max=MAX_LOG_RATIO))
    return constant - torch.expm1(log_ratio) - torch.exp(log_ratio) * gap
