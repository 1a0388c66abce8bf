"""A batch -> gradients on the model's parameters, one micro-batch at a time."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from grouptune import interrupts
from grouptune.model.layout import Layout
from grouptune.model.policy import Policy
from grouptune.objectives.losses import Objective, Tokens, importance_ratio, kl_penalty, policy_loss
from grouptune.runlog.state import Metrics
from grouptune.training.budget import Budget
from grouptune.training.division import FILLER, own_micro_batches
from grouptune.training.method import Batch, Stopwatch
from grouptune.training.metrics import diagnostic_metrics, token_metrics
from grouptune.training.workers import ALONE, Workers

Record = dict[str, Tensor]  # what the metrics are made of: mostly one value for each chosen token
Scale = Callable[[Tensor], Tensor]


def score(policy: Policy, layout: Layout, temperature: float, describe: bool, known: Tensor | None = None) -> Record:
    """One forward pass."""

    def compute() -> Record:
        features = policy.predicting_features(layout)
        record = {"logprobs": policy.head.logprobs(features, layout.rows, layout.targets, temperature, known)}
        if describe:
            entropies, likeliest = policy.head.describe(features, temperature)
            record |= {"entropy": entropies[layout.rows], "hit": likeliest[layout.rows] == layout.targets}
        return record

    return policy.shards.run(compute) if policy.shards else compute()


@dataclass(frozen=True)
class Scorer:
    policy: Policy
    budget: Budget
    temperature: float = 1.0
    objective: Objective = field(default_factory=Objective)
    # Inside this context the policy is the starting one. It is present when beta > 0.
    as_reference: Callable[[], AbstractContextManager[None]] | None = None
    diagnostics: bool = False
    workers: Workers = ALONE
    drop_gradients: Callable[[], None] = lambda: None

    def backward(self, batch: Batch, watch: Stopwatch, scale: Scale = lambda x: x, check: bool = False) -> Metrics:
        """Add the gradient of this worker's share of `scale(loss)` to the parameters. The metrics are of all.

        With `check`, the first micro-batch does without the tape, so that the scorer checks the sampler.
        """
        self.policy.model.train(batch.advantages is None)  # dropout would make the scorer disagree with the sampler
        has_loss = batch.weights > 0
        if batch.advantages is not None and not self.as_reference and not self.diagnostics:
            has_loss &= batch.advantages != 0  # such an episode's tokens still count in the weights
        needed = has_loss.nonzero().flatten().tolist()

        work = partial(self._own_share, batch, needed, watch, scale, check)
        if self.policy.shards:  # the others would be left waiting in the middle of a pass, so there is no second try
            shares = self.workers.gather(work(self.budget.size))
        else:
            shares = self.workers.each(lambda: self.budget.fit(work, self._undo))
        parts = defaultdict(list)
        for name, values in (item for records in shares for record in records for item in record.items()):
            parts[name].append(values)
        by_token = {name: torch.cat(values) for name, values in parts.items()}
        metrics = token_metrics(by_token, batch, needed, self.objective)
        return metrics | diagnostic_metrics(by_token, metrics, batch) if self.diagnostics and needed else metrics

    def _undo(self) -> None:
        self.drop_gradients()
        if self.policy.vision:
            self.policy.vision.tower.forget()

    def _own_share(
        self, batch: Batch, needed: Sequence[int], watch: Stopwatch, scale: Scale, check: bool, budget: int
    ) -> list[Record]:
        episodes, records = [batch.episodes[index] for index in needed], list[Record]()
        # What the sampler has computed is worth more than an even split.
        stays = batch.sampled_by and (batch.tape or any(episode.images for episode in episodes))
        owners = [batch.sampled_by[index] for index in needed] if stays else []
        micro_batches = own_micro_batches(self.policy, episodes, budget, self.workers, owners)
        last_use = {image: places for places in micro_batches for place in places for image in episodes[place].images}
        for places in micro_batches:
            if not places:
                self._micro_batch(Batch([FILLER], torch.zeros(1), None), [0], watch, scale)
                continue
            if not self.policy.shards:
                interrupts.check()
            source = replace(batch, tape=None) if check and not records else batch
            record = self._micro_batch(source, [needed[place] for place in places], watch, scale)
            records.append({name: values.detach().cpu() for name, values in record.items()})
            if self.policy.vision:
                with watch.stage("update"):
                    self.policy.vision.tower.finish(image for image, last in last_use.items() if last is places)
        return records

    def _micro_batch(self, batch: Batch, members: Sequence[int], watch: Stopwatch, scale: Scale) -> Record:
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
                reference = score(policy, layout, self.temperature, self.diagnostics)
            record["reference"] = reference["logprobs"]
            if self.diagnostics:
                record["reference_entropy"] = reference["entropy"]
        with watch.stage("update"):
            with batch.tape.replaying(layout) if batch.tape else nullcontext(False) as replayed:
                record |= score(policy, layout, self.temperature, self.diagnostics, sampled if replayed else None)
            logprobs = record["logprobs"]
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
        return record
