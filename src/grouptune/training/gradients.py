"""A batch -> gradients on the model's parameters, one micro-batch at a time."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from grouptune.model.policy import Policy
from grouptune.objectives.losses import Objective, Tokens, importance_ratio, kl_penalty, policy_loss
from grouptune.runlog.state import Metrics
from grouptune.training.method import Batch, Stopwatch
from grouptune.training.metrics import diagnostic_metrics, token_metrics


@dataclass(frozen=True)
class Scorer:
    policy: Policy
    token_budget: int
    temperature: float = 1.0
    objective: Objective = field(default_factory=Objective)
    # Inside this context the policy is the starting one. It is present when beta > 0.
    as_reference: Callable[[], AbstractContextManager[None]] | None = None
    diagnostics: bool = False

    def backward(
        self, batch: Batch, watch: Stopwatch, scale: Callable[[Tensor], Tensor] = lambda x: x, check: bool = False
    ) -> Metrics:
        """Add the gradient of `scale(loss)` to the parameters.

        With `check`, the first micro-batch does without the tape, so that the scorer checks the sampler.
        """
        self.policy.model.train(batch.advantages is None)  # dropout would make the scorer disagree with the sampler
        has_loss = batch.weights > 0
        if batch.advantages is not None and not self.as_reference and not self.diagnostics:
            has_loss &= batch.advantages != 0  # such an episode's tokens still count in the weights
        needed = has_loss.nonzero().flatten().tolist()

        records: dict[str, list[Tensor]] = defaultdict(list)
        episodes = [batch.episodes[index] for index in needed]
        micro_batches = self.policy.micro_batches(episodes, self.token_budget)
        last_use = {image: places for places in micro_batches for place in places for image in episodes[place].images}
        for places in micro_batches:
            source = replace(batch, tape=None) if check and not records else batch
            for name, values in self._micro_batch(source, [needed[place] for place in places], watch, scale).items():
                records[name].append(values.detach().cpu())
            if self.policy.vision:
                with watch.stage("update"):
                    self.policy.vision.tower.finish(image for image, last in last_use.items() if last is places)
        by_token = {name: torch.cat(parts) for name, parts in records.items()}
        metrics = token_metrics(by_token, batch, needed, self.objective)
        return metrics | diagnostic_metrics(by_token, metrics, batch) if self.diagnostics and needed else metrics

    def _micro_batch(
        self, batch: Batch, members: Sequence[int], watch: Stopwatch, scale: Callable[[Tensor], Tensor]
    ) -> dict[str, Tensor]:
        """Returns what the metrics are made of: mostly one value for each chosen token."""
        policy, objective, device = self.policy, self.objective, self.policy.device
        episodes = [batch.episodes[index] for index in members]
        layout = policy.lay_out(episodes)
        lengths = torch.tensor([len(episode.chosen) for episode in episodes])
        owner = torch.repeat_interleave(lengths)
        sampled = torch.tensor([logprob for episode in episodes for logprob in episode.logprobs], device=device)
        record = {"lengths": lengths, "computed": torch.tensor([layout.input_ids.numel()])}

        if self.as_reference:
            tower = policy.vision.tower.as_reference() if policy.vision else nullcontext()
            with watch.stage("reference"), torch.no_grad(), self.as_reference(), tower:
                features = policy.predicting_features(layout)
                record["reference"] = policy.head.logprobs(features, layout.rows, layout.targets, self.temperature)
                if self.diagnostics:
                    record["reference_entropy"] = policy.head.describe(features, self.temperature)[0][layout.rows]
        with watch.stage("update"):
            with batch.tape.replaying(layout) if batch.tape else nullcontext(False) as replayed:
                features = policy.predicting_features(layout)
            known = sampled if replayed else None
            logprobs = policy.head.logprobs(features, layout.rows, layout.targets, self.temperature, known)
            if batch.advantages is None:
                losses = -logprobs
            else:
                old = logprobs.detach() if batch.fresh else sampled
                tokens = Tokens(logprobs, old, batch.advantages[members][owner].float().to(device), owner.to(device))
                losses = policy_loss(tokens, objective)
                record |= {"ratio": importance_ratio(tokens, objective), "advantages": tokens.advantages}
                if batch.fresh and not replayed:  # or the sampler would be compared with itself
                    record["mismatch"] = (old - sampled).abs()
                if self.as_reference:
                    record["kl"] = kl_penalty(logprobs, old, record["reference"], objective.kl_times_ratio)
                    losses = losses + objective.beta * record["kl"]
            record["loss"] = losses * batch.weights[members][owner].float().to(device)
            scale(record["loss"].sum()).backward()
            if self.diagnostics:
                entropies, likeliest = policy.head.describe(features, self.temperature)
                record |= {"entropy": entropies[layout.rows], "hit": likeliest[layout.rows] == layout.targets}
        return record | {"logprobs": logprobs}
