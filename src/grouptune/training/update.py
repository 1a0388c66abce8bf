"""A batch -> gradients on the model's parameters, one micro-batch at a time."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from grouptune.episodes import Episode
from grouptune.methods.protocol import Batch, MicroBatch, Record, Stopwatch
from grouptune.models.scorers import TokenScores
from grouptune.runlog.state import Metrics
from grouptune.training.engine import Engine

Scale = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Updater:
    engine: Engine
    reference: Mapping[str, Tensor] | None = None  # a snapshot of the starting weights, if the method uses them

    def backward(self, batch: Batch, watch: Stopwatch, scale: Scale = lambda loss: loss) -> Metrics:
        """Add the gradient of this worker's share of `scale(loss)` to the parameters. The metrics are everyone's."""
        self.engine.policy.model.train(batch.uses_dropout)
        if not (trained := batch.trained()):
            return {"loss": 0.0}
        shares = self.engine.on_each_worker(partial(self._own_share, batch, trained, watch, scale), self._undo)
        parts = defaultdict(list)
        for name, values in (item for records in shares for record in records for item in record.items()):
            parts[name].append(values)
        record = {name: torch.cat(values) for name, values in parts.items()}
        computed, unshared = record.pop("computed").sum().item(), sum(batch.episodes[i].chosen[-1] for i in trained)
        metrics = {"loss": record["loss"].sum().item(), "frac_tokens_shared": max(0.0, 1 - computed / unshared)}
        return metrics | batch.update_metrics(record)

    def _undo(self) -> None:
        self.engine.weights.drop_gradients()
        self.engine.sampler.release_memory()
        if vision := self.engine.policy.vision:
            vision.tower.forget()

    def _own_share(self, batch: Batch, trained: list[int], watch: Stopwatch, scale: Scale, budget: int) -> list[Record]:
        engine, episodes = self.engine, [batch.episodes[index] for index in trained]
        is_on_policy = all(episode.weights_version == engine.weights_version for episode in episodes)
        # What the sampler has computed is worth more than an even split, and only its worker has the pictures.
        stays = (is_on_policy and engine.scorer.reuses_sampling) or any(episode.images for episode in episodes)
        owners = [batch.sampled_by[index] for index in trained] if stays and batch.sampled_by else []
        memberships = [
            [trained[place] for place in part] for part in engine.own_micro_batches(episodes, budget, owners)
        ]
        parts = [[batch.episodes[index] for index in members] for members in memberships]
        last_use = {image: number for number, part in enumerate(parts) for episode in part for image in episode.images}

        references, records = self._reference_scores(batch, parts, watch), []
        engine.weights.start_gradients()
        for number, reference in enumerate(references):
            with watch.stage("update"):
                scores = engine.forward(parts[number], batch.temperature, batch.diagnostics)
                if not parts[number]:
                    (scores.logprobs.sum() * 0).backward()
                    continue
                record = batch.loss(MicroBatch(memberships[number], scores, reference, is_on_policy))
                scale(record["loss"].sum()).backward()
                if vision := engine.policy.vision:
                    vision.tower.finish(image for image, last in last_use.items() if last == number)
            record["computed"] = torch.tensor([scores.computed])
            records.append({name: values.detach().cpu() for name, values in record.items()})
        return records

    @torch.no_grad()
    def _reference_scores(
        self, batch: Batch, parts: Sequence[Sequence[Episode]], watch: Stopwatch
    ) -> Sequence[TokenScores | None]:
        """All of them come first, so that the reference's weights can take the memory that the gradients will need."""
        if self.reference is None:
            return [None] * len(parts)
        with watch.stage("reference"), self.engine.weights.restored(self.reference), self.engine.policy.as_reference():
            return [self.engine.forward(part, batch.temperature, batch.diagnostics) for part in parts]
