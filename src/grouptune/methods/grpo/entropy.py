"""Add an entropy bonus to GRPO's loss, or restrict that loss to the tokens with the highest entropy."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from grouptune.core.episodes import Episode
from grouptune.core.state import Metrics
from grouptune.engine.engine import TokenEngine
from grouptune.engine.scoring.batch import MicroBatch, Record
from grouptune.engine.scoring.scorers import Scorer, TokenScores
from grouptune.methods.grpo.batch import GrpoBatch

BONUS_ENTROPY = "entropy_in_bonus"  # the metric that the adaptive coefficient follows


@dataclass(frozen=True, kw_only=True)
class EntropyBatch(GrpoBatch):
    """A GRPO batch whose loss is lowered by a coefficient times the mean entropy of the kept tokens.

    With `top_entropy_quantile`, only that share of the update's tokens is kept, for the policy loss too (Wang et al.,
    2025, arXiv:2506.01939). An adaptive coefficient acts only while the entropy is below its target, and moves toward
    holding it there (He et al., 2025, arXiv:2505.22312).
    """

    # `prepared` sets these.
    kept: dict[int, Tensor] = field(default_factory=dict)  # for each unmasked episode, a mask of its loss tokens
    coefficient: float = 0.0
    bonus_weight: float = 0.0  # the weight of each kept token's entropy in the loss

    def prepared(self, engine: TokenEngine, latest: Metrics) -> Self:
        settings, places = self.objective, self.unmasked()
        kept = {place: torch.ones(len(self.episodes[place].loss_positions), dtype=torch.bool) for place in places}
        if settings.top_entropy_quantile < 1 and places:
            entropies = self._present_entropies(engine, places)
            threshold = np.quantile(torch.cat(entropies).numpy(), 1 - settings.top_entropy_quantile)
            kept = {place: own >= float(threshold) for place, own in zip(places, entropies, strict=True)}
        coefficient, acts = settings.entropy_coef, True
        if settings.adaptive_entropy:
            coefficient = latest.get("entropy_coef", coefficient)
            acts = latest.get(BONUS_ENTROPY, math.inf) <= settings.entropy_target
        count = max(1, sum(int(mask.sum()) for mask in kept.values()))
        batch = super().prepared(engine, latest)
        return replace(batch, kept=kept, coefficient=coefficient, bonus_weight=acts * coefficient / count)

    def _present_entropies(self, engine: TokenEngine, places: Sequence[int]) -> list[Tensor]:
        """Return the tokens' entropies under the present weights. After a batch's first update, that costs a pass."""
        episodes = [self.episodes[place] for place in places]
        if self.old_logprobs is None:
            return [torch.tensor(episode.entropies) for episode in episodes]
        owners = [self.sampled_by[place] for place in places] if self.sampled_by else []
        scored = engine.logprobs(
            episodes, lambda scorer, part: scorer.score(part, self.temperature, True), owners=owners
        )
        return [scores.entropies for scores in scored if scores.entropies is not None]

    def trained(self) -> list[int]:
        return self.unmasked() if self.objective.has_entropy_bonus else super().trained()

    def read(self, scorer: Scorer, episodes: Sequence[Episode]) -> TokenScores:
        return (self.read_summarised if self.objective.has_entropy_bonus else super().read)(scorer, episodes)

    def loss(self, part: MicroBatch) -> Record:
        record = super().loss(part)
        if not self.objective.has_entropy_bonus:
            return record
        entropies, kept = part.scores.extras["entropy"], self._kept(part)
        bonus = self.bonus_weight * entropies * kept
        return record | {"loss": record["loss"] - bonus, "policy_loss": record["loss"], BONUS_ENTROPY: entropies[kept]}

    def _masked(self, part: MicroBatch, losses: Tensor) -> Tensor:
        return losses * self._kept(part)

    def _kept(self, part: MicroBatch) -> Tensor:
        return torch.cat([self.kept[index] for index in part.members]).to(part.scores.logprobs.device)

    def update_metrics(self, record: Record) -> Metrics:
        metrics, settings, coefficient = super().update_metrics(record), self.objective, self.coefficient
        if not settings.has_entropy_bonus:
            return metrics
        entropy = record[BONUS_ENTROPY].mean().item()
        if settings.adaptive_entropy and entropy <= settings.entropy_target:
            coefficient = min(coefficient + settings.entropy_coef_delta, settings.entropy_coef_max)
        elif settings.adaptive_entropy:
            coefficient = max(coefficient - settings.entropy_coef_delta, settings.entropy_coef_min)
        own = {"policy_loss": record["policy_loss"].sum().item(), "entropy_coef": coefficient, BONUS_ENTROPY: entropy}
        return metrics | own
