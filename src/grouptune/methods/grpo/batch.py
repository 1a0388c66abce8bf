"""GRPO's loss on one batch, and the statistics of its update, under TRL's names where it has one."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from grouptune.core.state import Metrics
from grouptune.engine.scoring.scorers import sampled_logprobs
from grouptune.methods.grpo.losses import Objective, Tokens, importance_ratio, kl_penalty, policy_loss
from grouptune.methods.protocol import Batch, MicroBatch, Record


@dataclass(frozen=True, kw_only=True)
class GrpoBatch(Batch):
    uses_dropout = False  # it would make the scorer disagree with the sampler
    advantages: Tensor  # [episodes]
    objective: Objective

    def trained(self) -> list[int]:
        """Without a KL term, an advantage of 0 gives no gradient. Such an episode still counts in the weights."""
        if self.objective.beta or self.diagnostics:
            return self.unmasked()
        return [index for index in self.unmasked() if self.advantages[index] != 0]

    def loss(self, part: MicroBatch) -> Record:
        episodes, logprobs = [self.episodes[index] for index in part.members], part.scores.logprobs
        lengths = torch.tensor([len(episode.loss_positions) for episode in episodes])
        sampled = sampled_logprobs(episodes, logprobs.device)
        # On the weights that sampled, the ratio is exactly 1, whatever the sampler's rounding was.
        old = logprobs.detach() if part.is_on_policy else sampled
        episode_of = torch.repeat_interleave(lengths).to(logprobs.device)
        tokens = Tokens(logprobs, old, self.by_token(self.advantages, part), episode_of)
        losses = self._policy_losses(part, policy_loss(tokens, self.objective))
        record = {"lengths": lengths, "logprobs": logprobs, "advantages": tokens.advantages}
        record["ratio"] = importance_ratio(tokens, self.objective)
        if part.is_on_policy and not part.scores.are_samplers:
            record["sampler_error"] = (old - sampled).abs()
        if part.scores.entropies is not None:
            record["entropy"] = part.scores.entropies
        if part.reference:
            record["reference"] = part.reference.logprobs
            record["kl"] = kl_penalty(logprobs, old, part.reference.logprobs, self.objective.kl_times_ratio)
            losses = losses + self.objective.beta * record["kl"]
        if part.reference and part.reference.entropies is not None:
            record["reference_entropy"] = part.reference.entropies
        return record | {"loss": losses * self.by_token(self.weights, part)}

    def _policy_losses(self, part: MicroBatch, losses: Tensor) -> Tensor:
        """A subclass may mask the tokens' losses, before the KL penalty is added."""
        return losses

    def update_metrics(self, record: Record) -> Metrics:
        metrics = {"kl": record["kl"].mean().item()} if "kl" in record else {}
        if "sampler_error" in record:
            metrics["sampling/sampling_logp_difference/mean"] = record["sampler_error"].mean().item()
            metrics["sampling/sampling_logp_difference/max"] = record["sampler_error"].max().item()
        if self.objective.loss not in ("sapo", "vespo"):  # these two do not clip
            metrics |= self._clipping(record)
        if self.diagnostics:
            metrics |= _diagnostics(record) | {"clip_ratio": metrics.get("clip_ratio/region_mean", 0.0)}
        return metrics

    def saved(self) -> dict[str, Any]:
        return super().saved() | {"advantages": self.advantages.tolist()}

    def _clipping(self, record: Record) -> Metrics:
        ratio, advantages, (lowest, highest) = record["ratio"], record["advantages"], self.objective.bounds
        counted = [len(item.loss_positions) for item, weight in zip(self.episodes, self.weights, strict=True) if weight]
        lengths = record["lengths"].repeat_interleave(record["lengths"])
        # A share of the tokens or, where an answer has one ratio, of the answers.
        shares = 1 / (lengths * len(counted)) if self.objective.ratio == "sequence" else 1 / sum(counted)
        low = (((ratio < lowest) & (advantages < 0)) * shares).sum().item()
        high = (((ratio > highest) & (advantages > 0)) * shares).sum().item()
        return {"clip_ratio/low_mean": low, "clip_ratio/high_mean": high, "clip_ratio/region_mean": low + high}


def _diagnostics(record: Record) -> Metrics:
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
