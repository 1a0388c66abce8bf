"""GRPO's loss on one batch, and the statistics of its update, under TRL's names where it has one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from grouptune.core.state import Metrics
from grouptune.engine.engine import TokenEngine
from grouptune.engine.scoring.batch import MicroBatch, Record
from grouptune.engine.scoring.scorers import TokenScores, sampled_logprobs
from grouptune.methods.grpo.losses import LOSSES, PolicyLoss, Tokens, importance_ratio, kl_penalty, sampler_weights
from grouptune.methods.grpo.settings import ObjectiveSettings
from grouptune.methods.protocol import Batch
from grouptune.models.patches.routers import experts_per_token


@dataclass(frozen=True, kw_only=True)
class GrpoBatch(Batch):
    """The sampled episodes of one update, with an advantage for each, and the policy loss on them.

    A token has three log-probs. The sampler's is in its episode, the old one is here, and the current one comes with
    each micro-batch. In the first update after sampling the old ones equal the current ones, so none are stored.
    """

    uses_dropout = False  # it would make the scorer disagree with the sampler
    advantages: Tensor  # [episodes]
    objective: ObjectiveSettings
    custom_loss: PolicyLoss | None = None
    old_logprobs: Mapping[int, Tensor] | None = None  # by the episode's index, on the CPU

    def trained(self) -> list[int]:
        """Return the indices of the episodes that need a backward pass, skipping those whose loss is sure to be 0."""
        if self.old_logprobs is not None:  # the same episodes give the same micro-batches and rounding
            return [index for index in self.unmasked() if index in self.old_logprobs]
        if self.objective.beta or self.diagnostics or self.custom_loss:
            return self.unmasked()
        return [index for index in self.unmasked() if self.advantages[index] != 0]

    def prepared(self, engine: TokenEngine, latest: Metrics) -> Self:
        # In 16 bits, rounding can send a token to another expert in the sampler than in the scorer.
        may_differ = engine.backend.dtype != torch.float32 and experts_per_token(engine.policy.model)
        if self.objective.sampler_correction != "auto" or not may_differ:
            return self
        return replace(self, objective=self.objective.model_copy(update={"sampler_correction": "token_truncate"}))

    def scored_whole(self, engine: TokenEngine) -> MicroBatch:
        """Return newly sampled episodes as one micro-batch for a held-out loss, without a pass of the policy.

        No gradient is taken and the ratio is 1, so the sampler's log-probs serve as the current ones.
        """
        places, reference = self.unmasked(), None
        if engine.plan.keeps_reference:
            reference = TokenScores(torch.cat([*engine.batch_logprobs(self, as_reference=True).values()]), 0)
        logprobs = sampled_logprobs([self.episodes[place] for place in places], torch.device("cpu"))
        return MicroBatch(places, TokenScores(logprobs, 0, are_samplers=True), reference, is_on_policy=True)

    def with_old_logprobs(self, engine: TokenEngine) -> Self:
        """Return a copy of the batch with the present weights' log-probs stored as the old ones, unless it has some."""
        if self.old_logprobs is not None:
            return self
        return replace(self, old_logprobs=engine.batch_logprobs(self))

    def loss(self, part: MicroBatch) -> Record:
        tokens, objective = self._tokens(part), self.objective
        losses = self._masked(part, (self.custom_loss or LOSSES[str(objective.loss)])(tokens, objective))
        record = {"lengths": torch.tensor(tokens.lengths), "logprobs": tokens.logprobs, "advantages": tokens.advantages}
        record |= {"ratio": importance_ratio(tokens, objective), **self._sampler_record(part, tokens)}
        if part.scores.entropies is not None:
            record["entropy"] = part.scores.entropies
        if part.reference:
            record["reference"] = reference = part.reference.logprobs
            record["kl"] = kl_penalty(tokens.logprobs, tokens.old_logprobs, reference, objective.kl_times_ratio)
            losses = losses + objective.beta * record["kl"]
        if part.reference and part.reference.entropies is not None:
            record["reference_entropy"] = part.reference.entropies
        return record | {"loss": losses * self.by_token(self.weights, part)}

    def update_metrics(self, record: Record) -> Metrics:
        metrics = sampler_metrics(record) | ({"kl": record["kl"].mean().item()} if "kl" in record else {})
        if self.objective.loss not in ("sapo", "vespo") and not self.custom_loss:  # which do not clip
            counted = [len(self.episodes[index].loss_positions) for index in self.unmasked()]
            lengths = record["lengths"].repeat_interleave(record["lengths"])
            by_answer = self.objective.ratio == "sequence"  # then answers are counted, and not tokens
            metrics |= self._clip_metrics(record, lengths * len(counted) if by_answer else sum(counted))
        if self.diagnostics:
            metrics |= _diagnostics(record) | {"clip_ratio": metrics.get("clip_ratio/region_mean", 0.0)}
        return metrics

    def subset_metrics(self, record: Record, members: Sequence[int]) -> Metrics:
        """Return nothing, since a task is judged by its rewards, and the record lacks the groups that tied."""
        return {}

    def saved(self) -> dict[str, Any]:
        old = self.old_logprobs or {}
        by_episode = [old[index].tolist() if index in old else None for index in range(len(self.episodes))]
        return super().saved() | {"advantages": self.advantages.tolist(), "old_logprobs": by_episode}

    def _tokens(self, part: MicroBatch) -> Tokens:
        """Gather the log-probs and the advantage of each trained token in a micro-batch."""
        episodes, current = [self.episodes[index] for index in part.members], part.scores.logprobs
        lengths, old = [len(episode.loss_positions) for episode in episodes], current.detach()
        if self.old_logprobs is not None:
            old = torch.cat([self.old_logprobs[index] for index in part.members]).to(current.device)
        reference = part.reference.logprobs if part.reference else None
        sampler = sampled_logprobs(episodes, current.device)
        return Tokens(current, old, sampler, reference, self.by_token(self.advantages, part), lengths)

    def _masked(self, part: MicroBatch, losses: Tensor) -> Tensor:
        """Return the tokens' policy losses unchanged. A subclass may zero some, before the KL penalty is added."""
        return losses

    def _sampler_record(self, part: MicroBatch, tokens: Tokens) -> Record:
        """Return how far the sampler's log-probs are from the old ones, and the weights that correct for it."""
        record = {} if part.scores.are_samplers else {"sampler_gap": tokens.old_logprobs - tokens.sampler_logprobs}
        if self.objective.sampler_correction in ("none", "auto"):
            return record
        weights = torch.stack([sampler_weights(tokens, self.objective, bounded) for bounded in (False, True)], -1)
        if self.objective.sampler_correction.startswith("sequence"):
            weights = weights[torch.tensor(tokens.lengths).cumsum(0) - 1]
        return record | {"sampler_weights": weights}

    def _clip_metrics(self, record: Record, divisors: Tensor | int) -> Metrics:
        """Return the fractions of ratios that were clipped below, above and in all, each counted as 1 / divisor."""
        ratio, advantages, (lowest, highest) = record["ratio"], record["advantages"], self.objective.clip_range
        low = (((ratio < lowest) & (advantages < 0)).double() / divisors).sum().item()
        high = (((ratio > highest) & (advantages > 0)).double() / divisors).sum().item()
        return {"clip_ratio/low_mean": low, "clip_ratio/high_mean": high, "clip_ratio/region_mean": low + high}


def sampler_metrics(record: Record) -> Metrics:
    """Summarise the gap between the sampler's and the old log-probs, and the importance weights, under TRL's names."""
    metrics = {}
    if "sampler_gap" in record:
        gap = record["sampler_gap"].abs()
        metrics = {"sampling_logp_difference/mean": gap.mean(), "sampling_logp_difference/max": gap.max()}
    if "sampler_weights" in record:
        raw, bounded = record["sampler_weights"].T
        metrics["frac_modified_importance_sampling_ratio"] = (raw != bounded).double().mean()
        for name, values in (("raw_importance_sampling_ratio", raw), ("importance_sampling_ratio", bounded)):
            metrics |= {f"{name}/min": values.min(), f"{name}/mean": values.mean(), f"{name}/max": values.max()}
    return {f"sampling/{name}": value.item() for name, value in metrics.items()}


def _diagnostics(record: Record) -> Metrics:
    """Return the perplexity, entropy and KL estimates that `run.diagnostics` adds to the log."""
    logprobs = record["logprobs"]
    series = {"ppl": -logprobs, "entropy_loss": -record["entropy"]}
    if "reference" in record:
        gap = logprobs - record["reference"]
        series |= {
            "k1_kl": gap,
            "kimi_kl": gap.square() / 2,
            "k3_kl": kl_penalty(logprobs, logprobs, record["reference"]),
            "delta_ref_ppl": -gap,
            "delta_ref_entropy_loss": record["reference_entropy"] - record["entropy"],
        }
    lengths = record["lengths"]
    weights = (1 / (lengths * len(lengths))).repeat_interleave(lengths)  # each answer first, and then over answers
    return {name: torch.dot(values, weights).item() for name, values in series.items()}
