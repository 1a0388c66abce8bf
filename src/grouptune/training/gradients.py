"""A batch -> gradients on the model's parameters, one micro-batch at a time."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from grouptune.episodes import Episode
from grouptune.model.policy import Policy
from grouptune.objectives.losses import kl_penalty, policy_loss
from grouptune.runlog.state import Metrics
from grouptune.training.method import Batch, Stopwatch


@dataclass(frozen=True)
class Scorer:
    policy: Policy
    token_budget: int
    temperature: float = 1.0
    beta: float = 0.0
    reference: Policy | None = None  # present when beta > 0

    def backward(self, batch: Batch, watch: Stopwatch, scale: Callable[[Tensor], Tensor] = lambda x: x) -> Metrics:
        """Add the gradient of `scale(loss)` to the parameters."""
        policy, advantages = self.policy, batch.advantages
        policy.model.train(advantages is None)  # dropout would make the scorer disagree with the sampler
        # With no KL term, an advantage of 0 leaves no loss. Its tokens still count in the weights.
        skip = advantages == 0 if advantages is not None and not self.beta else torch.zeros_like(batch.weights)
        needed = [index for index, skipped in enumerate(skip.tolist()) if not skipped]

        losses, penalties, mismatches, computed = [torch.zeros(1)], [], [], 0
        for places in policy.micro_batches([batch.episodes[index] for index in needed], self.token_budget):
            members = [needed[place] for place in places]
            episodes = [batch.episodes[index] for index in members]
            layout = policy.lay_out(episodes)
            sampled = torch.tensor([logprob for episode in episodes for logprob in episode.logprobs])
            computed += layout.input_ids.numel()
            if self.reference:
                with watch.stage("reference"), torch.no_grad():
                    reference_logprobs = self.reference.logprobs(layout, self.temperature)
            with watch.stage("update"):
                with batch.tape.replaying(layout) if batch.tape else nullcontext(False) as replayed:
                    logprobs = policy.logprobs(layout, self.temperature, sampled if replayed else None)  # [tokens]
                if advantages is None:
                    token_losses = -logprobs
                else:
                    old_logprobs = logprobs.detach()
                    token_losses = policy_loss(logprobs, old_logprobs, self._by_token(advantages[members], episodes))
                    if not replayed:  # or the sampler would be compared with itself
                        mismatches.append((old_logprobs.cpu() - sampled).abs())
                if self.reference:
                    penalty = kl_penalty(logprobs, old_logprobs, reference_logprobs)
                    token_losses = token_losses + self.beta * penalty
                    penalties.append(penalty.detach().cpu())
                loss = (token_losses * self._by_token(batch.weights[members], episodes)).sum()
                scale(loss).backward()
                losses.append(loss.detach().cpu()[None])

        metrics = {"loss": torch.cat(losses).sum().item()}
        if penalties:
            metrics["kl"] = torch.cat(penalties).mean().item()
        if mismatches:
            metrics["sampling/sampling_logp_difference/mean"] = torch.cat(mismatches).mean().item()
            metrics["sampling/sampling_logp_difference/max"] = torch.cat(mismatches).max().item()
        if needed:
            metrics["frac_tokens_shared"] = max(0.0, 1 - computed / sum(batch.episodes[i].chosen[-1] for i in needed))
        return metrics

    def _by_token(self, by_episode: Tensor, episodes: Sequence[Episode]) -> Tensor:
        lengths = torch.tensor([len(episode.chosen) for episode in episodes])
        return by_episode.float().repeat_interleave(lengths).to(self.policy.device)
