"""RLOO: a whole answer is one action, weighed against the mean of the others (Ahmadian et al., 2024, arXiv:2402.14740).

Unlike in GRPO, the KL penalty is part of the reward, and has no gradient of its own.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from grouptune.core.episodes import Episode
from grouptune.core.state import Metrics, TrainerState
from grouptune.engine.scoring.scorers import sampled_logprobs
from grouptune.methods.grpo.advantages import STD_FLOOR, group_advantages, spread, weighted_total
from grouptune.methods.grpo.batch import GrpoBatch
from grouptune.methods.grpo.losses import MAX_LOG_RATIO
from grouptune.methods.grpo.method import Grpo
from grouptune.methods.protocol import Batch, Engine, MicroBatch, Record, Stopwatch
from grouptune.rollouts.groups import Group

ROUNDING = 1e-5  # the sampler and the reference differ by this much even on the same weights


@dataclass(frozen=True, kw_only=True)
class RlooBatch(GrpoBatch):
    """Its weights only tell which answers are masked: each answer counts the same."""

    asks_for_reference = False

    def loss(self, part: MicroBatch) -> Record:
        episodes, logprobs = [self.episodes[index] for index in part.members], part.scores.logprobs
        sampled = sampled_logprobs(episodes, logprobs.device)
        moves = logprobs - (logprobs.detach() if part.is_on_policy else sampled)
        by_answer = moves.split([len(episode.loss_positions) for episode in episodes])
        ratio = torch.stack([own.sum() for own in by_answer]).clamp(max=MAX_LOG_RATIO).exp()
        advantages = self.advantages[list(part.members)].float().to(ratio.device)
        gains = (ratio * advantages).minimum(ratio.clamp(*self.objective.bounds) * advantages)
        # A masked answer has a ratio of 1 and no gradient. The micro-batch of the first trained one logs its term.
        masked = self.advantages[self.weights == 0].sum().item() * any(n in part.members for n in self.trained()[:1])
        record = {"loss": -(gains + masked / len(gains)) / len(self.episodes), "ratio": ratio, "advantages": advantages}
        is_check = part.is_on_policy and not part.scores.are_samplers
        return record | ({"sampler_error": (logprobs - sampled).abs()} if is_check else {})

    def update_metrics(self, record: Record) -> Metrics:
        ratio, advantages, (lowest, highest) = record["ratio"], record["advantages"], self.objective.bounds
        low = ((ratio < lowest) & (advantages < 0)).sum().item() / len(self.episodes)
        high = ((ratio > highest) & (advantages > 0)).sum().item() / len(self.episodes)
        metrics = {"clip_ratio/low_mean": low, "clip_ratio/high_mean": high, "clip_ratio/region_mean": low + high}
        metrics |= {"clip_ratio/low_min": float(low == 1), "clip_ratio/high_max": float(high > 0)}  # over answers
        if "sampler_error" in record:
            metrics["sampling/sampling_logp_difference/mean"] = record["sampler_error"].mean().item()
        return metrics


class Rloo(Grpo):
    def collect(
        self, engine: Engine, draws: Iterator[Sequence[int]], state: TrainerState, watch: Stopwatch
    ) -> Sequence[Batch]:
        settings = self._recipe.objective
        batches = [batch for batch in super().collect(engine, draws, state, watch) if isinstance(batch, RlooBatch)]
        distinct, metrics = batches[: settings.minibatches], dict(batches[0].metrics)
        rewards = torch.cat([batch.advantages for batch in distinct])
        if settings.beta:
            with watch.stage("reference"):
                kl = torch.cat([self._kl(engine, batch) for batch in distinct])
            tokens = sum(len(batch.episodes[index].loss_positions) for batch in distinct for index in batch.unmasked())
            rewards, metrics["kl"] = rewards - settings.beta * kl, kl.sum().item() / max(1, tokens)
        advantages = self._leave_one_out(rewards := rewards.view(-1, self._recipe.sampling.group_size))
        metrics["frac_reward_zero_std"] = (spread(rewards) < ROUNDING).double().mean().item()
        if "advantages" in metrics:
            metrics["advantages"] = advantages.mean().item()
        spans = pairwise(accumulate((len(batch.episodes) for batch in distinct), initial=0))
        parts = [advantages[start:end] for start, end in spans] * settings.passes
        first, *later = (replace(batch, advantages=own) for batch, own in zip(batches, parts, strict=True))
        return [replace(first, metrics=metrics), *later]

    def _advantages(self, groups: Sequence[Group]) -> Tensor:
        """The rewards themselves. `collect` makes advantages of them, once the reference has scored the answers."""
        totals = weighted_total(torch.cat([group.rewards for group in groups]), self._rollouts.reward_weights)
        bounds = self._recipe.objective.reward_range
        return totals.clamp(*bounds) if bounds else totals

    def _leave_one_out(self, rewards: Tensor) -> Tensor:
        """[groups, answers] -> [all answers]."""
        advantages = group_advantages(rewards, "none", "leave_one_out").flatten()
        if not self._recipe.objective.normalise_advantages:
            return advantages
        has_baseline = ~rewards.isnan() & ((~rewards.isnan()).sum(-1, keepdim=True) > 1)
        return (advantages / (spread(advantages[has_baseline.flatten()]) + STD_FLOOR)).nan_to_num()

    def _kl(self, engine: Engine, batch: Batch) -> Tensor:
        """[episodes]: each answer's log-prob under the policy that sampled it, minus that under the reference."""
        kl, places = torch.zeros(len(batch.episodes), dtype=torch.float64), batch.unmasked()
        episodes, owners = [batch.episodes[place] for place in places], [batch.sampled_by[place] for place in places]
        scored = engine.read_each(
            lambda scorer, part: scorer.score(part, batch.temperature), episodes, owners=owners, as_reference=True
        )
        for place, episode, scores in zip(places, episodes, scored, strict=True):
            kl[place] = sum(episode.logprobs) - scores.logprobs.double().sum()
        return kl

    def _batch(self, episodes: Sequence[Episode], weights: Tensor, advantages: Tensor) -> RlooBatch:
        return RlooBatch(
            episodes=episodes,
            weights=weights,
            advantages=advantages,
            objective=replace(self._objective, beta=0.0),
            temperature=self._temperature,
        )
