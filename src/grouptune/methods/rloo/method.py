"""RLOO: a whole answer is one action, weighed against the mean of the others (Ahmadian et al., 2024, arXiv:2402.14740).

Unlike in GRPO, the KL penalty is part of the reward, and has no gradient of its own.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import torch
from torch import Tensor

from grouptune.core.state import Metrics
from grouptune.core.tasks import by_task, mixed_metrics
from grouptune.engine.engine import TokenEngine
from grouptune.engine.scoring.batch import MicroBatch, Record
from grouptune.engine.stopwatch import Stopwatch
from grouptune.methods.grpo.advantages import STD_FLOOR, group_advantages, spread
from grouptune.methods.grpo.batch import GrpoBatch, sampler_metrics
from grouptune.methods.grpo.losses import MAX_LOG_RATIO, sampler_weights
from grouptune.methods.grpo.method import Grpo, task_by_task
from grouptune.rollouts.groups import Group

ROUNDING = 1e-5  # rewards that differ by less after the KL penalty count as tied


@dataclass(frozen=True, kw_only=True)
class RlooBatch(GrpoBatch):
    """The episodes of one RLOO update. Every answer counts the same, so `weights` only tells which are masked."""

    asks_for_reference = False

    def loss(self, part: MicroBatch) -> Record:
        tokens = self._tokens(part)
        moves = tokens.log_ratio.detach()  # the sampler weights scale the gradient, and leave the ratio as it is
        moves = moves + sampler_weights(tokens, self.objective) * (tokens.log_ratio - moves)
        ratio = torch.stack([own.sum() for own in moves.split(list(tokens.lengths))]).clamp(max=MAX_LOG_RATIO).exp()
        advantages = self.advantages[list(part.members)].float().to(ratio.device)
        gains = (ratio * advantages).minimum(ratio.clamp(*self.objective.clip_range) * advantages)
        # A masked answer's term has no gradient, and is logged once, with the first trained answer.
        masked = self.advantages[self.weights == 0].sum().item() * any(n in part.members for n in self.trained()[:1])
        record = {"loss": -(gains + masked / len(gains)) / len(self.episodes), "ratio": ratio, "advantages": advantages}
        return record | self._sampler_record(part, tokens)

    def update_metrics(self, record: Record) -> Metrics:
        metrics = self._clip_metrics(record, len(self.episodes)) | sampler_metrics(record)
        all_low, any_high = math.isclose(metrics["clip_ratio/low_mean"], 1), metrics["clip_ratio/high_mean"] > 0
        return metrics | {"clip_ratio/low_min": float(all_low), "clip_ratio/high_max": float(any_high)}  # over answers


class Rloo(Grpo):
    """Train with RLOO. It samples and evaluates as GRPO does, and has its own advantages and loss."""

    batch_type = RlooBatch

    def _minibatches(
        self, engine: TokenEngine, groups: Sequence[Group], watch: Stopwatch
    ) -> tuple[list[GrpoBatch], Metrics]:
        objective, metrics = self._objective, {}
        rewards = torch.stack([group.totals for group in groups])
        rewards = rewards.clamp(*objective.reward_range) if objective.reward_range else rewards
        batches = self._split(self._new_batch, groups, torch.zeros(rewards.numel()), objective.minibatches)
        if objective.beta:
            with watch.stage("reference"):
                batches = [batch.with_old_logprobs(engine) for batch in batches]
                kl = torch.cat([_answer_kl(engine, batch) for batch in batches])
            tokens = sum(len(batch.episodes[index].loss_positions) for batch in batches for index in batch.unmasked())
            rewards, metrics["kl"] = rewards - objective.beta * kl.view_as(rewards), kl.sum().item() / max(1, tokens)
        ties = by_task(zip((group.task for group in groups), (spread(rewards)[:, 0] < ROUNDING).tolist(), strict=True))
        shares = {task: {"frac_reward_zero_std": fmean(own)} for task, own in ties.items()}
        metrics |= mixed_metrics(shares, {task: len(own) for task, own in ties.items()})
        advantages = task_by_task(groups, lambda places: self._leave_one_out(rewards[places]))
        parts = advantages.flatten().split([len(batch.episodes) for batch in batches])
        without_kl = objective.model_copy(update={"beta": 0.0})  # it is in the advantages now
        batches = [replace(batch, objective=without_kl, diagnostics=False) for batch in batches]
        return [replace(batch, advantages=own) for batch, own in zip(batches, parts, strict=True)], metrics

    def _leave_one_out(self, rewards: Tensor) -> Tensor:
        """Return each answer's reward minus the mean of its group's others, for rewards of shape [groups, answers]."""
        advantages = group_advantages(rewards, "none", "leave_one_out")
        if not self._objective.normalise_advantages:
            return advantages
        has_baseline = ~rewards.isnan() & ((~rewards.isnan()).sum(-1, keepdim=True) > 1)
        return (advantages / (spread(advantages[has_baseline]) + STD_FLOOR)).nan_to_num()


def _answer_kl(engine: TokenEngine, batch: GrpoBatch) -> Tensor:
    """Return each answer's old log-prob minus its log-prob under the reference, or 0 if the answer is masked."""
    old, kl = batch.old_logprobs or {}, torch.zeros(len(batch.episodes), dtype=torch.float64)
    for place, reference in engine.batch_logprobs(batch, as_reference=True).items():
        kl[place] = (old[place].double() - reference).sum()
    return kl
